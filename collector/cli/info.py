"""`collector info DIR`."""

import argparse
import json

from collector.cli import options
from collector.dataset import summary
from collector.dataset.dataset import Dataset, view_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    data = Dataset(args.path, cache_bytes=0, storage_options=options.storage_options(args))
    found = summary.summarize(view_of(data).index)
    if args.json:
        print(json.dumps(found, indent=2))
        return 0
    facts, columns = summary.as_tables(found)
    print(view_of(data).where)
    options.print_table(facts)
    print()
    if columns:
        options.print_table(columns)
    else:
        print("There is no shard here. Subfolders are not searched.")
    return 0
