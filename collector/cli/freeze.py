"""`collector freeze DIR`."""

import argparse

from collector.cli import options
from collector.curate.freeze import freeze


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    options.add_sidecar(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    place = {"sidecar": args.sidecar, "storage_options": options.storage_options(args)}
    with options.progress_bar("episodes") as progress:
        fingerprint = freeze(args.path, progress=progress, **place)
    print(fingerprint)
    return 0
