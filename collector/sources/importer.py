"""Importer: how a format says which files are its own, and opens them."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from collector.errors import (
    CollectorError,
    ConversionError,
    SchemaError,
)
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import PICKLE_ADVICE
from collector.formats.containers.npz import open_npz
from collector.formats.containers.path import SourcePath
from collector.formats.opening import RewrittenShardError, try_open
from collector.formats.registry import format_of
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.sources.source import Options, Source

ARRAY_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")
_PICKLE = r".*\.(pkl|pickle|pt|pth|p|joblib|(pkl|pickle)\.\w+)"
_UNREADABLE = {
    _PICKLE: f"a pickle. {PICKLE_ADVICE[:-1]}",
    r".*\.tfrecord.*": "TFRecords. Give their folder, with dataset_info.json and features.json",
    r".*\.lance|_versions": "a Lance store. Save it as HDF5 or Parquet first",
    r".*\.(xlsx?|ods)": "a spreadsheet. Save it as CSV first",
    r".*\.(zip|tar|tgz|tar\.gz)": "an archive. Unpack it first",
}


def why_unreadable(path: SourcePath) -> str | None:
    """What a file is and what to do with it, if its name shows a kind that is not read."""
    kinds = (what for name, what in _UNREADABLE.items() if re.fullmatch(name, path.name, re.I))
    return next(kinds, None)


class Probe:
    """A source whose format is not known yet. What one importer learns of it is kept for all."""

    def __init__(self, path: SourcePath) -> None:
        self.path, self.is_folder = path, not path.is_file()

    @cached_property
    def file(self) -> SourcePath | None:
        """The source itself, or the npz, HDF5 or Parquet file that stands for its folder."""
        if not self.is_folder:
            return self.path
        files = [f for f in self.path.files() if format_of(f.name) or f.suffix in ARRAY_SUFFIXES]
        # One of our shards at either end makes it our folder, whatever else it holds.
        if len(files) > 1 and _is_ours(_as_shard(files[-1])):
            return files[-1]
        return files[0] if files else None

    @cached_property
    def shard(self) -> Shard | CollectorError | None:
        """`file` as a shard, or why it is none. None if it is not named like one."""
        return None if self.file is None else _as_shard(self.file)

    @cached_property
    def container(self) -> str | None:
        """What `file` is: "shard" for one of ours, "npz", "hdf5", "parquet", "arrow" or None."""
        file, shard = self.file, self.shard
        if file is None or why_unreadable(file):
            return None
        if _is_ours(shard):
            return "shard"
        if isinstance(shard, CollectorError) and not (
            isinstance(shard, RewrittenShardError) or isinstance(shard.__cause__, SchemaError)
        ):
            raise shard
        head = file.head(8)
        if head.startswith((b"PK\3\4", b"PK\5\6", b"PAR1")):
            return "parquet" if head.startswith(b"PAR1") else "npz"
        if head.startswith(b"ARROW1") or file.suffix == ".arrow":
            return "arrow"
        return "hdf5" if head.startswith(b"\x89HDF") or file.suffix in ARRAY_SUFFIXES[1:] else None

    @cached_property
    def names(self) -> frozenset[str]:
        """The top-level names in `file`, if it is another program's npz or HDF5 file."""
        if (file := self.file) is None or self.container not in ("npz", "hdf5"):
            return frozenset()
        if self.container == "hdf5":
            with hdf5.open_file(file) as root, file.reading():
                return frozenset(root)
        with open_npz(file) as arrays:
            if any(name.endswith("data.pkl") for name in arrays.unreadable):
                raise ConversionError(f"{file} is a PyTorch pickle. {PICKLE_ADVICE}")
            if arrays.pickled and not arrays.columns:
                raise ConversionError(f"{file} holds only pickled objects. {PICKLE_ADVICE}")
            return frozenset(arrays.names())


def _as_shard(file: SourcePath) -> Shard | CollectorError | None:
    return try_open(file.parent.folder, file.name) if format_of(file.name) else None


def _is_ours(shard: object) -> bool:
    return isinstance(shard, Shard) and shard.version > 0


#: Takes the folder, the shards that are open already, and the options `columns` and `videos`.
ScanFolder = Callable[[SourcePath, Mapping[str, Shard], tuple[str, ...] | None, bool], Scan]


class Importer(NamedTuple):
    """One format that `convert` and `Dataset` read. `--from` takes `name` or an alias."""

    name: str
    #: Whether a source has this format. The first importer to say so opens it.
    detect: Callable[[Probe], bool]
    open: Callable[[SourcePath, Options], Source]
    aliases: tuple[str, ...] = ()
    #: Each npz or HDF5 file is a dataset, so a folder of them is several sources.
    one_file: bool = False
    #: A flat table may have its arrays' names. One that has an alignment stated, and shows by its
    #: other columns or its mapping that it is a table, is read as one.
    table_like: bool = False
    #: Its files often lie in a run's folder by chance, so they do not keep a writer out of it.
    loose_files: bool = False
    #: For a format whose own index lets `Dataset` open it without looking at each episode.
    in_place: ScanFolder | None = None
