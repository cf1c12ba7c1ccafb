"""Telling a source's format from its files, and opening it."""

import itertools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from collector._types import StorageOptions
from collector.dataset import marker
from collector.dataset.dataset import Dataset
from collector.dataset.listing import FolderSource, try_open
from collector.errors import (
    CollectorError,
    ConversionError,
    CorruptShardError,
    NotFoundError,
    SchemaError,
    UsageError,
)
from collector.exchange.align import ALIGNMENTS
from collector.exchange.containers import hdf5
from collector.exchange.containers.arrays import PICKLE_ADVICE
from collector.exchange.containers.npz import open_npz
from collector.exchange.containers.text import text_suffix
from collector.exchange.files import Location
from collector.exchange.importers import minari, rewritten, robomimic
from collector.exchange.importers.d3rlpy import open_d3rlpy
from collector.exchange.importers.d4rl import D4RL, OGBench
from collector.exchange.importers.dreamer_v3 import DreamerV3
from collector.exchange.importers.imitation import open_imitation
from collector.exchange.importers.lerobot import LeRobot
from collector.exchange.importers.native import FAMILY, Native, writer_of
from collector.exchange.importers.rlds import RLDS
from collector.exchange.importers.stable_baselines import StableBaselines
from collector.exchange.importers.stable_worldmodel import StableWorldModel
from collector.exchange.importers.table import Table, table_files
from collector.exchange.importers.table_mapping import ROLES
from collector.exchange.source import Options, Source
from collector.formats.opening import RewrittenShardError
from collector.formats.registry import format_of
from collector.formats.shard import Shard

_Importer = Callable[[Location, Options], Source]
#: Formats of which each file is a dataset, so that a folder of them is several sources.
_ONE_FILE: dict[str, _Importer] = {
    "d4rl": D4RL,
    "ogbench": OGBench,
    "d3rlpy": open_d3rlpy,
    "robomimic": robomimic.Demonstrations,
    "robosuite": robomimic.Demonstrations,
    "isaac_lab": robomimic.Demonstrations,
    "stable_baselines": StableBaselines,
    "imitation": open_imitation,
    "stable_worldmodel": StableWorldModel,
}
_WHOLE: dict[str, _Importer] = {
    "dreamer_v3": DreamerV3,
    "minari": minari.Minari,
    "lerobot": LeRobot,
    "table": Table,
}
SOURCE_FORMATS = ("collector", "rewritten", *FAMILY, *_ONE_FILE, *_WHOLE, "rlds")
_ALIASES = {"dreamer": "dreamer_v2", "lerobot_v2": "lerobot", "lerobot_v3": "lerobot"}
_ALIASES |= dict.fromkeys(("npz", "hdf5", "parquet"), "collector")
_ALIASES |= dict.fromkeys(("csv", "jsonl"), "table")

_CONTAINERS = (".npz", ".h5", ".hdf5", ".hdf")
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".p", ".joblib")
_OF_TABLES = {*ROLES["episode"], *ROLES["done"], *ROLES["terminated"], *ROLES["truncated"]}
_OF_TABLES -= {"is_last", "is_terminal"}
_TFRECORDS = (
    "stored as TFRecords, which only TensorFlow reads. Pass its episodes from Python: collector."
    'convert(tfds.as_numpy(tfds.builder_from_directory(path).as_dataset("train")), target)'
)
_DECLINED = {
    r".*\.tfrecord.*": _TFRECORDS,
    r".*\.lance|_versions": "a Lance store. Save it as HDF5 or Parquet first",
    r".*\.(xlsx?|ods)": "a spreadsheet. Save it as CSV first",
    r".*\.(zip|tar|tgz|tar\.gz)": "an archive. Unpack it first",
}


def format_named(name: str) -> str:
    """The format that `--from` means: case, `-` and `_` do not matter."""
    known = {key: key for key in SOURCE_FORMATS} | _ALIASES
    bare = {key.replace("_", ""): format for key, format in known.items()}
    if (found := bare.get(re.sub(r"[-_ ]", "", str(name).lower()))) is None:
        raise UsageError(f"Cannot read {name!r}. The formats are: {', '.join(SOURCE_FORMATS)}.")
    return found


def open_sources(
    source: Any,
    source_format: str | None = None,
    options: Options | None = None,
    storage_options: StorageOptions = None,
) -> list[Source]:
    """Open a path, a URL, a Dataset or an iterable of RLDS episodes.

    A folder of files that are each a dataset, such as D4RL's, gives one source for each.
    """
    options = options or Options()
    format = None if source_format is None else format_named(source_format)
    if isinstance(source, Dataset):
        return [Native(source)]
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or isinstance(source, bytes | dict):
            raise UsageError(
                "A source is a path, a URL, a Dataset or an iterable of RLDS episodes, not "
                f"{type(source).__name__}."
            )
        return [RLDS(source, options)]
    return _open(Location.of(source, storage_options), format, options)


def _open(location: Location, format: str | None, options: Options) -> list[Source]:
    is_folder = not location.is_file()
    shards = (
        FolderSource(location.folder)
        if is_folder
        else FolderSource(location.parent.folder, location.name)
    )
    if is_folder and not location.is_folder():
        raise NotFoundError(f"{location} does not exist.")
    job = marker.read_marker(shards.folder) if is_folder else None
    if job is not None and not job.get("append"):
        raise marker.unfinished(shards.folder)
    if format == "rlds":
        raise ConversionError(f"{location}: RLDS is {_TFRECORDS}.")
    stated = format
    if format is None:
        format = _of_folder(location, shards) if is_folder else _of_file(location, shards)
        # A stated alignment says that these arrays are to be read as a table.
        if options.alignment and (format in FAMILY or format in _ONE_FILE):
            format = "table"
    if format in _WHOLE:
        return [_WHOLE[format](location, options)]
    if format in _ONE_FILE:
        if not is_folder or (location / "state.json").is_file():
            return [_ONE_FILE[format](location, options)]
        files = [file for file in location.files() if file.suffix in _CONTAINERS]
        if not files:
            raise ConversionError(f"{location} holds no npz or HDF5 file.")
        return [opened for file in files for opened in _open(file, stated, options)]
    return [_open_native(location, shards, options, format, stated=stated is not None)]


def _open_native(
    location: Location, shards: FolderSource, options: Options, format: str, *, stated: bool
) -> Source:
    folder = location.parent if shards.name else location
    name = format if format in FAMILY else None
    try:
        return Native.open(shards, folder, options, name, force=format == "rewritten")
    except CorruptShardError as error:
        if name is None or not isinstance(error.__cause__, SchemaError):
            raise
        if not stated:
            raise ConversionError(
                f"{error.path} is not an episode of the {name} format: {error.__cause__}. Say how "
                f"its rows line up with --alignment ({', '.join(ALIGNMENTS)}), or move it away."
            ) from error
    source = Table(location, replace(options, alignment="into", boundaries="files"))
    source.format = name
    return source


def _of_folder(folder: Location, shards: FolderSource) -> str:
    if (folder / "meta/info.json").is_file():
        return "lerobot"
    if minari.data_folder(folder):
        return "minari"
    files = folder.files()
    if (described := folder / "dataset_info.json").is_file() and (folder / "state.json").is_file():
        with described.reading():
            return "imitation" if "acts" in described.json().get("features", ()) else "table"
    if arrays := [file for file in files if format_of(file.name) or file.suffix in _CONTAINERS]:
        # One of our shards at either end makes it our folder, whatever else has got into it.
        if len(arrays) > 1 and format_of(arrays[-1].name):
            last = try_open(shards.folder, arrays[-1].name)
            if isinstance(last, Shard) and last.version:
                return "collector"
        return _of_file(arrays[0], FolderSource(shards.folder, arrays[0].name))
    if table_files(folder):
        return "table"
    subfolders = folder.folders()
    for entry in (folder, *files, *subfolders):
        _decline(entry)
    if not files and not subfolders:
        return "collector"
    below = [str(found) for found in itertools.islice(_datasets_below(subfolders), 4)]
    hint = f" Subfolders are not searched; try {', '.join(below)}." if below else ""
    raise ConversionError(f"{folder} holds no dataset of a known format.{hint}")


def _datasets_below(folders: list[Location]) -> Iterable[Location]:
    waiting = list(folders)
    for folder in itertools.islice(waiting, 200):
        if (
            (folder / "meta/info.json").is_file()
            or (folder / "data/metadata.json").is_file()
            or any(format_of(file.name) for file in folder.files())
        ):
            yield folder
        else:
            if any(file.suffix == ".pt" for file in folder.files()) and folder.name.isdigit():
                raise ConversionError(f"{folder} holds PyTorch pickles. {PICKLE_ADVICE}")
            waiting += folder.folders()


def _decline(entry: Location) -> None:
    if entry.suffix in _PICKLES or re.search(r"\.(pkl|pickle)\.\w+$", entry.name):
        raise ConversionError(f"{entry} is a pickle. {PICKLE_ADVICE}")
    for pattern, what in _DECLINED.items():
        if re.fullmatch(pattern, entry.name, re.I):
            raise ConversionError(f"{entry} is {what}.")


def _of_file(file: Location, shards: FolderSource) -> str:
    if file.name in ("metadata.json", "main_data.hdf5") and minari.data_folder(file):
        return "minari"
    if text_suffix(file):
        return "table"
    _decline(file)
    opened = try_open(shards.folder, shards.name) if shards.name and format_of(file.name) else None
    if isinstance(opened, Shard) and opened.version:
        return "collector"
    head = file.head(8)
    if isinstance(opened, CollectorError) and not (
        isinstance(opened, RewrittenShardError) or isinstance(opened.__cause__, SchemaError)
    ):
        raise opened
    if head.startswith(b"PK"):
        return _of_npz(file, opened)
    if head.startswith(b"PAR1") and opened is not None:
        with rewritten.open_stock(file) as arrays:
            ours = {"episode_id", "step"} <= arrays.names() and rewritten.looks_ours(arrays)
        return "collector" if ours else "table"
    if head.startswith((b"PAR1", b"ARROW1")) or file.suffix == ".arrow":
        return "table"
    if head.startswith(b"\x89HDF") or file.suffix in _CONTAINERS[1:]:
        return _of_hdf5(file)
    if head.startswith(b"\x80") or (head.startswith(b"\x93NUMPY") and b"|O" in file.head(128)):
        raise ConversionError(f"{file} is a pickle. {PICKLE_ADVICE}")
    raise ConversionError(
        f"{file} is not of a known format: expected npz, HDF5, Parquet, Arrow, CSV or JSON Lines."
    )


def _of_arrays(names: set[str]) -> str | None:
    if {"ep_len", "ep_offset"} <= names:
        return "stable_worldmodel"
    if {"observations", "actions", "terminals"} <= names:
        if "episode_terminals" in names:
            return "d3rlpy"
        return "d4rl" if "rewards" in names else "ogbench"
    if {"obs", "acts", "indices", "terminal"} <= names:
        return "imitation"
    return "stable_baselines" if {"obs", "actions", "episode_starts"} <= names else None


def _of_npz(file: Location, opened: object) -> str:
    with open_npz(file) as arrays:
        names = arrays.names()
        reward = arrays.columns.get("reward")
        if any(name.endswith("data.pkl") for name in arrays.unreadable):
            raise ConversionError(f"{file} is a PyTorch pickle. {PICKLE_ADVICE}")
        if arrays.pickled and not arrays.columns:
            raise ConversionError(f"{file} holds only pickled objects. {PICKLE_ADVICE}")
    if "stepid" in names or {"id", "is_first"} <= names:
        return "dreamer_v3"
    if found := _of_arrays(names):
        return found
    if isinstance(opened, RewrittenShardError):
        return "collector"
    if reward is None or "action" not in names or opened is None:
        return "table"
    writer = writer_of(names, len(reward.shape))
    # A first action and reward of zero may be chance, so a table's columns weigh more.
    tabular = names & _OF_TABLES or any(name.startswith("next_") for name in names)
    return "table" if tabular and writer == "planet" else writer


def _of_hdf5(file: Location) -> str:
    import h5py

    with hdf5.open_file(file) as root, file.reading():
        names = set(root)
        data = root.get("data")
        if isinstance(data, h5py.Group) and (
            {"env_args", "env_info"} & set(data.attrs) or any(n.startswith("demo") for n in data)
        ):
            return robomimic.variant(root)
        if {"columns", "num_episodes"} <= names:
            return "d3rlpy"
        if "episode_0" in names and "terminations" in root["episode_0"]:
            return "minari"
        if found := _of_arrays(names):
            return found
        ours = format_of(file.name) and rewritten.looks_ours(hdf5.arrays_of(file, root))
    return "collector" if ours else "table"
