"""The ids and groups of a dataset's episodes, for an import and for reading in place.

An id hashes an episode's rows as its data file has them, and the sizes of its videos' packets. It
leaves out what LeRobot's tools number anew, and takes a task's text in place of its number.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

from collector._types import Array
from collector.errors import ConversionError, NotFoundError
from collector.formats.containers.arrow_digests import batches, range_digests
from collector.formats.containers.mp4 import packet_sizes, read_samples
from collector.formats.containers.path import SourcePath
from collector.schema.content_ids import content_id
from collector.sources.digests import group_of
from collector.sources.lerobot import steps
from collector.sources.lerobot.files import DataFile, Files, index_file, open_parquet
from collector.sources.lerobot.meta import Clip, Meta
from collector.storage.memo import Memo
from collector.storage.pool import concurrently

#: Flat or drawn pictures give packets of few sizes, which tell them apart too little. If the first
#: `_LOOKED_AT` have fewer than `_VARIED` sizes, the bytes of the first packets are hashed as well.
_LOOKED_AT, _VARIED, _MOST_BYTES = 16, 8, 1 << 20
_FILES_A_JOB, _SMALL_BYTES = 64, 1 << 18
#: The digest of an episode's rows and its group, or why they cannot be read.
_Rows: TypeAlias = tuple[bytes, str] | ConversionError


class _Tables(NamedTuple):
    rows: dict[int, _Rows]
    #: The positions of the episodes that have each digest.
    equals: dict[bytes, list[int]]
    nbytes: int = 0


class _Clips(NamedTuple):
    #: By position. A video that is missing or damaged has none.
    digests: dict[int, bytes]
    nbytes: int = 0


class Ids:
    """Works out what it is asked for, once. Equal episodes are told apart by their order."""

    def __init__(self, meta: Meta, files: Files) -> None:
        self._meta, self._files, self._memo = meta, files, Memo("ids", 0)
        self._tables: _Tables | None = None
        self._ids: dict[int, str] = {}

    def groups(self, positions: Sequence[int]) -> list[str]:
        """Reads all data files, and no video."""
        return [self._rows(position)[1] for position in positions]

    def ids(self, positions: Sequence[int]) -> list[str]:
        digests = {self._rows(at)[0] for at in positions if at not in self._ids}
        alike = [(digest, self._all_tables().equals[digest]) for digest in digests]
        places = list({place for _, equal in alike for at in equal for place in self._places[at]})
        found = concurrently([self._meta.folder.folder], self._clips, places)
        clips = dict(zip(places, found, strict=True))
        for digest, equal in alike:
            earlier: dict[str, int] = {}
            for at in equal:
                videos = [clips[place].digests.get(at, b"") for place in self._places[at]]
                whole = xxh3_128_hexdigest(digest + b"".join(videos))
                earlier[whole] = earlier.get(whole, -1) + 1
                self._ids[at] = content_id(whole, earlier[whole])
        return [self._ids[position] for position in positions]

    def identity(self, position: int) -> tuple[str, str]:
        return self.ids([position])[0], self._rows(position)[1]

    def continues(self, before: "Ids") -> bool:
        """Whether all rows that `before` has read stand at the same positions here."""
        if before._tables is None:
            return True
        rows = self._all_tables().rows
        return all(rows.get(at) == known for at, known in before._tables.rows.items())

    def _rows(self, position: int) -> tuple[bytes, str]:
        found = self._all_tables().rows[position]
        if isinstance(found, ConversionError):
            raise found
        return found

    def _all_tables(self) -> _Tables:
        if self._tables is None:
            self._tables = self._memo.get("tables", self._read_tables)
        return self._tables

    def _read_tables(self) -> _Tables:
        files, by_file = self._files, dict[SourcePath, list[int]]()
        for position, listed in enumerate(self._meta.listed):
            if listed.rows and not files.lacks_rows(listed):
                data = files.indexed.get(listed.number)
                by_file.setdefault(data.file if data else files[listed.path], []).append(position)
        found, items, folder = _Tables({}, {}), list(by_file.items()), self._meta.folder.folder
        step = max(1, min(_FILES_A_JOB, len(items) // folder.concurrency))
        jobs = [items[at : at + step] for at in range(0, len(items), step)]
        for of_files in concurrently([folder], self._read_files, jobs):
            found.rows.update(of_files)
        for position, rows in sorted(found.rows.items()):
            if not isinstance(rows, ConversionError):
                found.equals.setdefault(rows[0], []).append(position)
        return found

    def _read_files(self, items: Sequence[tuple[SourcePath, list[int]]]) -> dict[int, _Rows]:
        """Small files that hold one episode each are hashed together, which is twice as quick."""
        import pyarrow as pa

        found: dict[int, _Rows] = {}
        small: dict[int, Any] = {}
        for file, positions in items:
            listed = self._meta.listed[positions[0]]
            data = self._files.indexed.get(listed.number)
            try:
                with open_parquet(file, data and data.footer) as reader:
                    names = sorted(set(reader.schema_arrow.names).difference(steps.COUNTERS))
                    if len(positions) == 1 and _is_small(reader.metadata, listed.rows):
                        small[positions[0]] = reader.read(names, use_threads=False)
                    else:
                        ranges = self._ranges(data or index_file(file, reader), positions, found)
                        found |= self._hashed(batches(reader, names), names, ranges)
            except ConversionError as error:
                found |= dict.fromkeys(positions, error)
        for schema, alike in itertools.groupby(small, lambda position: small[position].schema):
            together = list(alike)
            ends = itertools.accumulate(
                (small[position].num_rows for position in together), initial=0
            )
            ranges = dict(zip(together, itertools.pairwise(ends), strict=True))
            table = pa.concat_tables([small[position] for position in together])
            found |= self._hashed([table], schema.names, ranges)
        return found

    def _ranges(
        self, data: DataFile, positions: Sequence[int], failures: dict[int, _Rows]
    ) -> dict[int, tuple[int, int]]:
        ranges = {}
        for position in positions:
            try:
                ranges[position] = data.rows_of(self._meta.listed[position])
            except ConversionError as error:
                failures[position] = error
        return ranges

    def _hashed(
        self, tables: Iterable[Any], names: Sequence[str], ranges: Mapping[int, tuple[int, int]]
    ) -> dict[int, _Rows]:
        meta, head = self._meta, repr(list(names)).encode()
        texts = dict.fromkeys(filter(steps.indexes_tasks, names), self._as_texts)
        digests = range_digests(tables, names, list(ranges.values()), texts)
        roles = steps.roles(self._with_videos, names)
        by_role: dict[str, list[list[bytes]]] = {"actions": [], "observations": []}
        for name, of_column in zip(names, digests, strict=True):
            if meta.features.get(name, {}).get("dtype") != "image":
                by_role.get(roles[name][0], []).append(of_column)
        actions, states = (
            zip(*of_role, [b""] * len(ranges), strict=True) for of_role in by_role.values()
        )
        wholes = (
            xxh3_128_digest(head + b"".join(of_episode))
            for of_episode in zip(*digests, strict=True)
        )
        pairs = zip(wholes, map(group_of, actions, states), strict=True)
        return dict(zip(ranges, pairs, strict=True))

    def _as_texts(self, numbers: Array) -> Array:
        """A hash of each task's text, or its number if it has none."""
        hashes = self._task_hashes
        if numbers.dtype.kind not in "iu" or not len(hashes):
            return numbers
        listed = (numbers >= 0) & (numbers < len(hashes))
        return np.where(listed, hashes.take(numbers.astype(np.int64), mode="clip"), numbers)

    @cached_property
    def _task_hashes(self) -> Array:
        texts = [(text or "").encode(errors="surrogatepass") for text in self._meta.task_texts()]
        return np.array([xxh3_64_intdigest(text) >> 1 for text in texts], np.int64)

    @cached_property
    def _with_videos(self) -> Meta:
        """An import without videos has the ids of one with them, if they are there."""
        if self._meta.cameras != self._meta.videos:
            with contextlib.suppress(ConversionError):
                return Meta(self._meta.folder)
        return self._meta

    @cached_property
    def _places(self) -> list[list[tuple[str, str]]]:
        """For each episode, each camera and its file."""
        cameras = sorted(self._with_videos.cameras)
        return [
            [(key, listed.clips[key].path) for key in cameras]
            for listed in self._with_videos.listed
        ]

    @cached_property
    def _in_file(self) -> dict[tuple[str, str], dict[int, Clip]]:
        found: dict[tuple[str, str], dict[int, Clip]] = {}
        for position, listed in enumerate(self._with_videos.listed):
            for key, clip in listed.clips.items():
                found.setdefault((key, clip.path), {})[position] = clip
        return found

    def _clips(self, place: tuple[str, str]) -> _Clips:
        return self._memo.get(place, partial(self._read_clips, place))

    def _read_clips(self, place: tuple[str, str]) -> _Clips:
        file, clips = self._files[place[1]], self._in_file[place]
        try:
            with file.reading():
                digests = _clip_digests(file, list(clips.values()), self._meta.fps)
        except ConversionError:
            return _Clips({})
        except NotFoundError:
            if self._files.has(place[1]):
                raise
            return _Clips({})
        return _Clips(dict(zip(clips, digests, strict=True)))


def _is_small(footer: Any, rows: int) -> bool:
    """Whether a file has just so many rows, in one small row group."""
    alone = footer.num_rows == rows and footer.num_row_groups == 1
    return bool(alone and footer.row_group(0).total_byte_size < _SMALL_BYTES)


def _clip_digests(file: SourcePath, clips: Sequence[Clip], fps: float) -> list[bytes]:
    if len(clips) == 1 and clips[0] == Clip(clips[0].path):  # The whole file.
        listed = packet_sizes(file)
        if _vary(np.frombuffer(listed, ">u4", len(listed) // 4)[:_LOOKED_AT]):
            return [xxh3_128_digest(listed)]
    samples, _ = read_samples(file)
    order = samples.ticks.argsort(kind="stable")
    sizes, offsets = samples.sizes[order], samples.offsets[order]
    seconds = np.array([clip[1:] for clip in clips]) - 0.5 / fps
    bounds = (samples.ticks[order] / samples.rate).searchsorted(seconds)
    heads = np.minimum(bounds[:, :1] + np.arange(_LOOKED_AT), bounds[:, 1:] - 1)
    listed, digests = sizes.astype(">u4").tobytes(), []
    for (first, end), varied in zip(bounds.tolist(), _vary(sizes[heads]).tolist(), strict=True):
        hashed = listed[4 * first : 4 * end]
        if hashed and not varied:
            end = first + max(1, int(sizes[first:end].cumsum().searchsorted(_MOST_BYTES)))
            hashed += _packet_bytes(file, offsets[first:end].tolist(), sizes[first:end].tolist())
        digests.append(xxh3_128_digest(hashed))
    return digests


def _vary(sizes: Array) -> Array:
    """Whether there are enough different ones along the last axis."""
    ordered = np.sort(sizes)
    return np.asarray((ordered[..., 1:] != ordered[..., :-1]).sum(-1) + 1 >= _VARIED)


def _packet_bytes(file: SourcePath, offsets: list[int], sizes: list[int]) -> bytes:
    low, high = min(offsets), max(map(sum, zip(offsets, sizes, strict=True)))
    data = file.holder.read(file.name, low, min(high - low, 16 * _MOST_BYTES))
    return b"".join(data[at - low : at - low + n] for at, n in zip(offsets, sizes, strict=True))
