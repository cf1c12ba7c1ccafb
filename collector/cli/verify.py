"""`collector verify DIR`."""

import argparse

from collector.check.verify import verify
from collector.cli import options
from collector.cli.options import add_workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    parser.add_argument(
        "--alignment", action="store_true", help="also test whether the actions lie one row off"
    )
    parser.add_argument(
        "--env", help="replay in this environment for --alignment (default: the stored one)"
    )
    options.add_env_options(parser)
    parser.add_argument(
        "--quarantine",
        action="store_true",
        help="move damaged shards to DIR/quarantine, and save their intact episodes",
    )
    options.add_view(parser)
    options.add_sidecar(parser)
    add_workers(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.env:
        options.import_from_here()
    with options.progress_bar("shards") as progress:
        report = verify(
            args.path,
            view=args.view,
            alignment=args.alignment,
            env=args.env,
            env_options=dict(args.env_option),
            quarantine=args.quarantine,
            storage_options=options.storage_options(args),
            sidecar=args.sidecar,
            progress=progress,
            workers=args.workers,
            ray=args.ray,
        )
    print(report)
    return 0 if report.ok else 1
