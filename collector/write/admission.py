"""The folder that a writer adds to: which format it has, and which columns it admits."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from collector.errors import CollectorWarning, VersionError
from collector.formats.opening import try_open_all
from collector.formats.registry import FORMATS, Format, format_of
from collector.formats.shard import Shard
from collector.index.listing import refuse_foreign, shard_names
from collector.schema.columns import FLAG_COLUMNS, Column, check_columns, merge_columns
from collector.storage.folder import Folder

#: The manifests that a writer reads to learn a folder's columns, spread over its shards.
_SAMPLED_SHARDS = 256
_SAMPLED_REMOTELY = 32
MANY_FILES = 20_000
_ADVICE = "Write to another folder, or make the columns agree (dtypes= chooses a dtype)."


def default_format(folder: Folder) -> Format:
    """npz, unless the folder could not take a file for each episode."""
    return FORMATS["npz" if folder.most_files == math.inf else "parquet"]


def existing_format(folder: Folder) -> Format:
    """The format of a folder's newest shard, else the default one."""
    if not (names := shard_names(listed := folder.names())):
        refuse_foreign(folder, listed)
    return (format_of(names[-1]) if names else None) or default_format(folder)


class Admission:
    """Checks columns against the folder's shards and against everything admitted before."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        #: Each set of columns that the folder has, and where, for messages. None until it is read.
        self._members: dict[tuple[Column, ...], str] | None = None
        self._admitted: dict[tuple[Column, ...], tuple[Column, ...]] = {}
        self._files = 0
        self._warned = False

    def admit(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Return the columns with the folder's `optional` and `meaning`, or raise if they clash."""
        key = tuple(columns)
        if key not in self._admitted:
            if self._members is None:
                self._members = self._read_folder()
            whole = (*key, *FLAG_COLUMNS)
            check_columns(whole)
            members = [(where, known) for known, where in self._members.items()]
            merged = merge_columns([*members, ("The new episode", whole)], advice=_ADVICE)
            check_columns(merged.values())
            if whole not in self._members:  # New columns may change the meaning of earlier ones.
                self._admitted.clear()
            self._members.setdefault(whole, f"an earlier episode in {self._folder.path}")
            self._admitted[key] = tuple(replace(merged[c.name], dtype=c.dtype) for c in key)
        return self._admitted[key]

    def known_columns(self) -> dict[str, Column]:
        """Those of the folder, and all that were admitted."""
        if self._members is None:
            self._members = self._read_folder()
        return {column.name: column for columns in self._members for column in columns}

    def _read_folder(self) -> dict[tuple[Column, ...], str]:
        """Damaged shards are left to readers to report: they must not stop a recording."""
        names = shard_names(listed := self._folder.names())
        self._files = len(names)
        most = _SAMPLED_SHARDS if self._folder.concurrency == 1 else _SAMPLED_REMOTELY
        sample = names[:: -(len(names) // most + 1)]
        members = {}
        for result in try_open_all(self._folder, sample):
            if isinstance(result, VersionError):
                raise result
            if isinstance(result, Shard):
                members[result.columns] = result.where
        if not members:
            refuse_foreign(self._folder, listed)
        return members

    def warn_of_many_files(self, added: int) -> None:
        """Warn once, if the folder has very many files with those that were `added` to it."""
        if not self._warned and self._files + added > MANY_FILES:
            self._warned = True
            warnings.warn(
                f"{self._folder.path} holds over {MANY_FILES:,} files, because npz takes one for "
                f'each episode. format="parquet" or "hdf5" packs many episodes into a shard, and '
                f"opens much faster.",
                CollectorWarning,
                stacklevel=4,
            )
