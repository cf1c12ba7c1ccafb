"""`collector info DIR`."""

import argparse
import json

from collector.cli import options
from collector.curate.layers import stored_layers
from collector.dataset import summary
from collector.dataset.dataset import view_of
from collector.dataset.saved import view_names
from collector.index.additions.files import LAYERS, VIEWS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_layers(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    data = options.open_dataset(args, args.path, cache_bytes=0)
    found = summary.summarize(view_of(data).index)
    homes = [home for home in view_of(data).catalog.homes.all() if LAYERS in home.names]
    layers = sorted({name for home in homes for name in stored_layers(home.folder)})
    with_views = [home for home in view_of(data).catalog.homes.all() if VIEWS in home.names]
    views = sorted({name for home in with_views for name in view_names(home.folder)})
    added = {"layers": layers, "views": views, "card": data.card}
    found |= {key: value for key, value in added.items() if value}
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
