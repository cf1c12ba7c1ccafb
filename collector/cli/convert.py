"""`collector convert SRC... DST`."""

import argparse
from typing import Any

from collector.cli import options
from collector.cli.options import add_workers
from collector.exchange import export
from collector.exchange.convert import convert
from collector.exchange.opening import importers
from collector.formats.registry import FORMATS
from collector.sources.align import ALIGNMENTS
from collector.sources.d4rl import TERMINALS
from collector.sources.opening import CHOICES

_EXPORT_OPTIONS = ("fps", "task", "dataset_id", "one_hot", "flatten", "for_agent")


def _by_column(value: str) -> dict[str, Any]:
    return options.PAIRS | {"metavar": f"COLUMN={value}"}


def _max_age(text: str) -> tuple[str, Any]:
    return options.key_and_value(text if "=" in text else f"*={text}")


def _explained(choices: dict[str, str]) -> str:
    return "; ".join(f"{name}: {meaning}" for name, meaning in choices.items())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help="a folder, file or URL")
    parser.add_argument("target", metavar="DST", help="the folder to write")
    parser.add_argument(
        "--format",
        choices=[*FORMATS, *export.FORMATS],
        help="the target's format (default: that of its shards, else npz; on the Hub, parquet)",
    )
    options.add_compression(parser)
    options.add_codecs(parser, ". lossless decodes a column; keep alone copies a source's frames")
    parser.add_argument("--append", action="store_true", help="add to a target that is not empty")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be done")
    options.add_mixed_fps(parser)
    options.add_storage_options(parser)
    add_workers(parser)

    add = parser.add_argument_group("reading the source").add_argument
    add("--from", dest="source_format", metavar="NAME", help=", ".join(i.name for i in importers()))
    add(
        "--alignment",
        choices=CHOICES["alignment"],
        help=f"needed for a table. {_explained(ALIGNMENTS)}",
    )
    add(
        "--map",
        type=options.pair,
        action="append",
        default=[],
        metavar="PART=COLUMNS",
        help="the source's columns for episode, step, action, reward, terminated, truncated, done, "
        "is_first, info/NAME, next/NAME or an observation's name, as in 'observ=obs_*'; repeatable",
    )
    add("--terminals", choices=CHOICES["terminals"], help=f"for D4RL. {_explained(TERMINALS)}")
    add("--boundaries", choices=CHOICES["boundaries"], help="what ends an episode, where in doubt")
    add("--decimal", choices=CHOICES["decimal"], metavar="SIGN", help="of a CSV file: . or ,")
    add("--encoding", metavar="NAME", help="of text files, such as windows-1252 (default: UTF-8)")
    add("--no-videos", dest="videos", action="store_false", help="leave LeRobot's videos out")
    add("--split", metavar="NAME", help="for RLDS in a TFDS folder: the split to read")
    add("--partial", action="store_true", help="take what is there of a partial download")

    add = parser.add_argument_group("importing bags").add_argument
    add("--rule", help="latest, nearest, linear or all; repeatable", **_by_column("RULE"))
    add(
        "--max-age",
        type=_max_age,
        action="append",
        default=[],
        metavar="[COLUMN=]SECONDS",
        help="an older value is a gap, at which the episode is cut; repeatable",
    )
    add("--max-length", help="the values that a row holds under the rule all", **_by_column("N"))
    add("--clock", choices=CHOICES["clock"], help="which of a message's two times to use")

    options.add_layers(parser)

    selecting = parser.add_argument_group("selecting")
    options.add_where(selecting, "keep")
    add = selecting.add_argument
    add("--min-return", type=float, metavar="R")
    add("--max-return", type=float, metavar="R")
    add("--min-steps", type=int, metavar="N")
    add("--max-steps", type=int, metavar="N")
    add("--id", dest="ids", action="append", metavar="ID", help="keep this episode; repeatable")
    add(
        "--columns",
        type=options.names,
        action="extend",
        metavar="A,B",
        help="keep these names, groups or globs, beside action and reward",
    )
    options.add_column_changes(selecting)

    add = parser.add_argument_group("exporting").add_argument
    add("--fps", type=float, help="lerobot: frames a second; also the rows a second of a bag")
    add("--task", help="lerobot: the task's description")
    add("--dataset-id", help="minari: NAMESPACE/NAME-vK")
    add("--one-hot", type=int, metavar="N", help="dreamer: the number of discrete actions")
    add(
        "--for-agent",
        action="store_const",
        const=True,
        help="dreamerv3: its agent's keys, dtypes and action scale",
    )
    add("--no-one-hot", dest="one_hot", action="store_const", const=False, help="keep integers")
    add(
        "--flatten",
        action="store_const",
        const=True,
        help="d4rl, lerobot: one vector of observations",
    )


def run(args: argparse.Namespace) -> int:
    passed: tuple[str, ...] = (
        "append",
        "dry_run",
        "source_format",
        "videos",
        "ids",
        "columns",
        "compression",
    )
    passed += ("split", "partial", "where", "layers", "sidecar", "mixed_fps", "encoding")
    bounds = ("min_return", "max_return", "min_steps", "max_steps")
    sources = args.sources
    if args.view or args.clip:
        of_importers = ("source_format", "alignment", "terminals", "boundaries")
        stated = {name: getattr(args, name) for name in of_importers}
        sources = options.open_dataset(args, sources, mapping=dict(args.map) or None, **stated)
        vars(args).update(dict.fromkeys(of_importers), layers=[], sidecar=None, map=[])
    with options.progress_bar("episodes") as progress:
        report = convert(
            sources,
            args.target,
            args.format,
            mapping=dict(args.map) or None,
            **options.column_changes(args),
            codecs=dict(args.codec),
            rules=dict(args.rule) or None,
            max_age=dict(args.max_age) or None,
            max_lengths=dict(args.max_length) or None,
            progress=progress,
            workers=args.workers,
            ray=args.ray,
            storage_options=options.storage_options(args),
            **{
                name: getattr(args, name) for name in (*passed, *bounds, *CHOICES, *_EXPORT_OPTIONS)
            },
        )
    print(report)
    return 0
