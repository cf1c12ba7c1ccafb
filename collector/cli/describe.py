"""`collector describe DIR [KEY=VALUE...]`."""

import argparse
import json

from collector.cli import options
from collector.curate.tag import write_card

_TEXTS = ("license", "citation", "description")


def _names(text: str) -> tuple[str, list[str]]:
    column, equals, names = text.partition("=")
    if not column or not equals:
        raise argparse.ArgumentTypeError("expected a column, =, and its names with commas between")
    return column, [name.strip() for name in names.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="a folder or URL")
    add(
        "fields",
        nargs="*",
        type=options.field,
        metavar="KEY=VALUE",
        help="any field. A value is JSON or text; null removes the field",
    )
    for name in _TEXTS:
        add(f"--{name}", metavar="TEXT")
    add("--fps", type=float, help="steps a second")
    add(
        "--names", type=_names, action="append", metavar="COLUMN=A,B", help="of a vector's elements"
    )
    options.add_sidecar(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    flags = {name: getattr(args, name) for name in (*_TEXTS, "fps")}
    flags["names"] = args.names and dict(args.names)
    fields = dict(args.fields) | {key: value for key, value in flags.items() if value is not None}
    card = write_card(args.path, fields, args.sidecar, options.storage_options(args))
    print(json.dumps(card, indent=2, ensure_ascii=False))
    return 0
