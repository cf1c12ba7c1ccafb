"""Arguments and output that several commands share."""

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from collector._types import Progress
from collector.dataset.dataset import Dataset
from collector.errors import UsageError
from collector.formats.frames.codec import KEEP, LOSSLESS, Codec
from collector.index.additions.comparing import exact_value, typed_value
from collector.index.listing import Sources


def _split(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key.strip() or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    return key, value


def key_and_value(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is JSON where it can be, else text. It is never echoed."""
    key, value = _split(text)
    try:
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return key, value


#: Arguments of `add_argument` for a `KEY=VALUE` flag that may be repeated.
PAIRS: dict[str, Any] = {
    "type": key_and_value,
    "action": "append",
    "default": [],
    "metavar": "KEY=VALUE",
}


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        help="passed to fsspec for a URL, such as endpoint_url=...; repeatable",
        **PAIRS,
    )


def storage_options(args: argparse.Namespace) -> dict[str, Any] | None:
    return dict(args.storage_option) or None


def add_sidecar(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sidecar",
        metavar="DIR",
        help="a folder with layers, tags and a card, beside the dataset's own",
    )


def add_view(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--view", metavar="NAME", help="a view that Dataset.save has stored")


def add_layers(parser: argparse.ArgumentParser) -> None:
    """Add `args.layers`, `args.sidecar`, `args.view` and `args.clip`."""
    add_view(parser)
    parser.add_argument(
        "--clip", metavar="NAME", help="keep the ranges of rows in this tag or bool column"
    )
    parser.add_argument(
        "--layer",
        dest="layers",
        action="append",
        default=[],
        metavar="NAME",
        help="also read this layer; repeatable",
    )
    add_sidecar(parser)


def add_mixed_fps(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mixed-fps", action="store_true", help="allow rates to differ")


def add_where(parser: argparse._ActionsContainer, verb: str) -> None:
    parser.add_argument(
        "--where",
        action="append",
        metavar="CONDITION",
        help=f"{verb} the episodes that pass it, as in 'bad!=true' or 'return>0 or steps<10'. "
        "The language is that of the viewer's filter; repeatable",
    )


def add_env_options(parser: argparse.ArgumentParser) -> None:
    """For a command that rebuilds the stored environment."""
    parser.add_argument(
        "--env-option",
        help="passed to the environment, over the stored ones; repeatable",
        **PAIRS,
    )


def import_from_here() -> None:
    """Let module:callable name a file in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def open_dataset(args: argparse.Namespace, path: Sources, **more: Any) -> Dataset:
    """For a command that has called `add_layers` and `add_storage_options`."""
    # Rates matter only to a command that stores the episodes together, which has the flag.
    added = {"layers": args.layers, "sidecar": args.sidecar, "view": args.view}
    added["mixed_fps"] = getattr(args, "mixed_fps", True)
    data = Dataset(path, **added, storage_options=storage_options(args), **more)
    return data if args.clip is None else data.clip(args.clip)


def field(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE` for a tag or a field of the card. The version 1.10 stays text."""
    key, value = _split(text)
    return key.strip(), (typed_value if key.strip() == "fps" else exact_value)(value)


def add_compression(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compression",
        choices=["deflate", "gzip", "zstd", "lz4", "none"],
        help="npz: deflate; hdf5: gzip (default) or zstd; parquet: zstd (default) or lz4; "
        "none is sampled through a memory map",
    )


def _codec(text: str) -> tuple[str, str | Codec]:
    if text == KEEP:
        return "*", KEEP
    name, _, settings = text.partition("=")
    codec, *more = settings.split(",")
    pairs = dict(item.partition("=")[::2] for item in more)
    if not (name and codec and pairs.keys() <= {"quality", "keyframes"}) or not all(
        map(str.isdecimal, pairs.values())
    ):
        raise argparse.ArgumentTypeError(
            "expected a column and its codec, with whole numbers for any quality and keyframes"
        )
    try:
        numbers = {key: int(value) for key, value in pairs.items()}
        return name, codec if codec in (KEEP, LOSSLESS) and not more else Codec(codec, **numbers)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def add_codecs(parser: argparse.ArgumentParser, more: str = "") -> None:
    """`dict(args.codec)` is the argument `codecs=`."""
    parser.add_argument(
        "--codec",
        type=_codec,
        action="append",
        default=[],
        metavar="COLUMN=CODEC",
        help="jpeg, h264, av1, or delta for depth, as in image=h264 or "
        f"image=av1,quality=25,keyframes=4; repeatable{more}",
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    """Add `args.workers` and `args.ray`, each None unless it is given."""
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="work in N processes (default: by the size of the work and the CPUs)",
    )
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run the workers on a Ray cluster: HOST:PORT, auto, or local to start one",
    )


@contextlib.contextmanager
def progress_bar(unit: str) -> Iterator[Progress]:
    """Yield a `progress(done, total)` that draws a bar, on a terminal only."""
    with tqdm(unit=f" {unit}", disable=None, leave=False, delay=0.5) as bar:

        def progress(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield progress


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)).rstrip())


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return key, value


def _size(text: str) -> tuple[str, tuple[int, int]]:
    name, size = pair(text)
    if not (found := re.fullmatch(r"(\d+)(?:\s*[x,]\s*(\d+))?", size.strip(), re.IGNORECASE)):
        raise argparse.ArgumentTypeError(
            f"expected a height and a width such as 224x224, got {size}"
        )
    return name, (int(found[1]), int(found[2] or found[1]))


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def add_column_changes(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--rename", type=pair, action="append", default=[], metavar="OLD=NEW", help="repeatable")
    add("--resize", type=_size, action="append", default=[], metavar="NAME=HxW", help="repeatable")
    add(
        "--role",
        type=pair,
        action="append",
        default=[],
        metavar="NAME=WORDS",
        help="what a column is: observation, action, reward, other, step, colours or measurements",
    )
    add("--dtype", type=pair, action="append", default=[], metavar="NAME=DTYPE", help="repeatable")


def column_changes(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `Dataset` and `convert` both take."""
    changes = {"rename": dict(args.rename), "resize": dict(args.resize), "dtypes": dict(args.dtype)}
    return changes | {"roles": {name: names(words) for name, words in args.role}}
