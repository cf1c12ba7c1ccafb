"""`collector layers DIR`."""

import argparse

from collector.cli import options
from collector.curate.layers import list_layers, remove_layer
from collector.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a folder or URL")
    parser.add_argument("--remove", metavar="NAME", help="delete this layer")
    parser.add_argument("--yes", action="store_true", help="needed to delete")
    options.add_sidecar(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    place = {"sidecar": args.sidecar, "storage_options": options.storage_options(args)}
    if args.remove is None:
        print("\n".join(list_layers(args.path, **place)) or "There are no layers.")
    elif not args.yes:
        raise UsageError("Nothing was deleted. Add --yes to delete the layer for good.")
    else:
        remove_layer(args.path, args.remove, **place)
        print(f"Deleted the layer {args.remove}.")
    return 0
