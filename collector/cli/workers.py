"""`--workers N` and `--ray ADDRESS`, for the commands that can spread their work."""

import argparse


def add_workers(parser: argparse.ArgumentParser) -> None:
    """Add `args.workers` and `args.ray`, each None unless it is given."""
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="work in N processes (default: in this one; with --ray, one for each CPU)",
    )
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run the workers on a Ray cluster: HOST:PORT, auto, or local to start one",
    )
