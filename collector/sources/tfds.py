"""RLDS in a folder of TensorFlow Datasets, as Open X-Embodiment is published."""

import math
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from collector._args import counted
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.lazy import Lazy, LazyColumn
from collector.formats.containers.path import SourcePath
from collector.formats.containers.tfrecord import examples
from collector.schema.columns import DTYPES, TEXT, text_array
from collector.sources.importer import Importer, Probe
from collector.sources.rlds import RldsSource
from collector.sources.source import Episode, Episodes, Options, without_steps
from collector.sources.tfds_images import frames

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_CARD = ("description", "citation", "license")
_INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction")


class _Feature(NamedTuple):
    """`shape` is that of one value. `encoding` is "none", "bytes", "zlib" or "image"."""

    key: str
    dtype: np.dtype
    shape: tuple[int, ...]
    encoding: str


def version_folder(folder: SourcePath) -> SourcePath | None:
    """The folder with the files, given it or the dataset's folder if that has one version."""

    def has_files(place: SourcePath) -> bool:
        return all((place / name).is_file() for name in ("dataset_info.json", "features.json"))

    if has_files(folder):
        return folder
    versions = [below for below in folder.folders() if below.name.replace(".", "").isdecimal()]
    is_one = len(versions) == 1 and "." in versions[0].name
    return versions[0] if is_one and has_files(versions[0]) else None


class TfdsFolder(RldsSource):
    random_access = False

    uses = ("alignment", "split")

    def __init__(self, location: SourcePath, options: Options) -> None:
        folder = version_folder(location) if location.is_folder() else None
        if folder is None:
            raise ConversionError(
                f"{location} is no TFDS folder: expected dataset_info.json and features.json "
                "beside the TFRecord files. Give the folder of one version, such as NAME/1.0.0."
            )
        super().__init__(location, options)
        with (file := folder / "features.json").reading():
            self._read_features(file, file.json())
        with (file := folder / "dataset_info.json").reading():
            described = file.json()
            stated = {**described, **described.get("redistributionInfo", {})}
            self.card = {key: stated[key] for key in _CARD if stated.get(key)}
            self._split = self._choose(described, options.split)
            self._shards = _shards(folder, described, self._split)
        present = {file.name for file in folder.files()}
        if absent := [file for file, count in self._shards if count and file.name not in present]:
            raise ConversionError(
                f"{absent[0]} is missing, of {len(absent)} such files of the split. Download them."
            )
        if "invalid" in self._fields:
            self.notes.append("Episodes that are flagged invalid count as those without a step.")
        self.count = sum(count for _, count in self._shards)

    def _read_features(self, file: SourcePath, described: dict[str, Any]) -> None:
        top = described.get("featuresDict", {}).get("features", {})
        if "sequence" not in top.get("steps", {}):
            raise ConversionError(
                f"{file} describes no sequence 'steps', so this is not RLDS, or an old TFDS wrote "
                "it. If it loads there, pass tfds.as_numpy(dataset) to collector.convert."
            )
        steps = dict(_features(top.pop("steps")["sequence"]["feature"], "steps"))
        others = {n: f for key, item in top.items() for n, f in _features(item, key)}
        self._steps = {name.removeprefix("steps/"): f for name, f in steps.items() if f}
        self._fields = {name: f for name, f in others.items() if f and f.encoding != "image"}
        lost = [name for name in steps if not steps[name]] + [*others.keys() - self._fields.keys()]
        self.notes += left_out(sorted(lost), "neither numbers nor text of one shape")

    def _choose(self, described: dict[str, Any], split: str | None) -> str:
        sizes = {s["name"]: sum(map(int, s.get("shardLengths", ()))) for s in described["splits"]}
        listed = {name: f"{name} ({counted(size, 'episode')})" for name, size in sizes.items()}
        split = next(iter(sizes)) if split is None and len(sizes) == 1 else split
        if split is None or split not in sizes:
            problem = "has several splits" if split is None else f"has no split {split!r}"
            raise ConversionError(
                f"{self.name} {problem}. Choose one with --split (split=): "
                f"{', '.join(listed.values())}."
            )
        self.notes += left_out([listed[n] for n in sizes if n != split], "other splits")
        return split

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        wanted, end = self._positions(start, stop), 0
        for file, count in self._shards:
            first, end = end, end + count
            if not (in_file := range(max(first, wanted.start), min(end, wanted.stop))):
                continue
            with closing(examples(file, in_file.start - first)) as records:
                for position in in_file:
                    label = f"{file}, record {position - first + 1}"
                    if (record := next(records, None)) is None:
                        raise _miscounted(file, count)
                    yield self._read(file, record, position, label)
                if in_file.stop == end and next(records, None) is not None:
                    raise _miscounted(file, count)

    def _read(
        self, file: SourcePath, record: dict[str, Array], position: int, label: str
    ) -> Episode:
        arrays, fields = NamedArrays(), {}
        for name, feature in self._steps.items():
            with file.reading(repr(name)):
                if len(values := record[feature.key]):
                    arrays.columns[name] = _column(file, feature, values)
        for name, feature in self._fields.items():
            with file.reading(repr(name)):
                if len(values := record[feature.key]):
                    fields[name] = _column(file, feature, values)[0:1][0]
        for name in _INSTRUCTIONS:
            column = arrays.columns.get(name)
            if column is not None and column.dtype.kind == "U" and len(column.shape) == 1:
                fields |= {"task": task} if (task := str(column[0:1][0])) else {}
        if np.any(fields.pop("invalid", False)):
            return Episode(without_steps(), position, label)
        episode = self._episode(position, label, arrays, {"split": self._split, **fields})
        # Decoders of JPEG differ in their last bit, and an id must not.
        images = [name for name, feature in self._steps.items() if feature.encoding == "image"]
        episode.unhashed = frozenset(name.removeprefix("observation/") for name in images)
        return episode


def _miscounted(file: SourcePath, count: int) -> ConversionError:
    return ConversionError(
        f"{file} does not hold the {counted(count, 'episode')} that dataset_info.json counts for "
        "it. Download both again."
    )


def _shards(
    folder: SourcePath, described: dict[str, Any], name: str
) -> list[tuple[SourcePath, int]]:
    """The files of a split, each with its number of episodes."""
    if (kind := described.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ConversionError(
            f"{folder} is stored as {kind}, but only TFRecords are read. Load it with TFDS, and "
            "pass its episodes to collector.convert."
        )
    split = next(split for split in described["splits"] if split["name"] == name)
    counts, found = list(map(int, split.get("shardLengths", ()))), []
    total = f"{len(counts):05}"
    for number, count in enumerate(counts):
        index, path = f"{number:0{len(total)}}", split.get("filepathTemplate") or _TEMPLATE
        words = {"DATASET": described["name"], "SPLIT": name, "FILEFORMAT": kind}
        words |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
        for word, value in words.items():
            path = path.replace(f"{{{word}}}", value)
        found.append((folder / path, count))
    return found


def _features(
    described: dict[str, Any], name: str, outer: tuple[int, ...] = ()
) -> Iterator[tuple[str, _Feature | None]]:
    """Each leaf by its path; None if it is no array of one shape. `outer` are sequences' sizes."""
    if "featuresDict" in described:
        for key, item in sorted(described["featuresDict"].get("features", {}).items()):
            yield from _features(item, f"{name}/{key}", outer)
        return
    if (sequence := described.get("sequence")) is not None:
        yield from _features(sequence["feature"], name, (*outer, int(sequence.get("length", -1))))
        return
    leaf = described.get("tensor", described.get("image"))
    if "text" in described or "classLabel" in described:
        leaf = {"dtype": "string" if "text" in described else "int64"}
    if leaf is None or (dtype := {**DTYPES, "string": TEXT}.get(leaf["dtype"])) is None:
        yield name, None
        return
    shape = (*outer, *map(int, leaf.get("shape", {}).get("dimensions", ())))
    encoding = "image" if "image" in described else (leaf.get("encoding") or "none").lower()
    key = f"{name}/ragged_flat_values" if outer and name.startswith("steps/") else name
    fixed = encoding == "image" or min(shape, default=1) > 0
    is_plain = fixed and not (outer and encoding != "none") and not leaf.get("optional")
    yield name, _Feature(key, dtype, shape, encoding) if is_plain else None


def _column(file: SourcePath, feature: _Feature, values: Array) -> LazyColumn:
    key, dtype, shape, encoding = feature
    if encoding == "image":
        return frames(file, key, values, dtype, shape)
    if encoding != "none":
        return _unpacked(file, feature, values)
    values = values.reshape(-1, *shape)
    if dtype.kind == "U":
        texts = [text.decode(errors="backslashreplace") for text in values.flat]
        strings = np.array(texts, object).reshape(values.shape)
        return Lazy(strings.shape, TEXT, lambda a, b: text_array(strings[a:b]))
    if values.dtype.kind != ("f" if dtype.kind == "f" else "i"):
        raise ValueError(f"features.json declares {dtype}, but it holds {values.dtype}")
    return values.astype(dtype, copy=False)


def _unpacked(file: SourcePath, feature: _Feature, values: Array) -> LazyColumn:
    """Each value is an array's own bytes, which may be compressed."""
    key, dtype, shape, encoding = feature
    size = math.prod(shape) * dtype.itemsize

    def read(start: int, stop: int) -> Array:
        with file.reading(repr(key)):
            items = values[start:stop].tolist()
            if encoding == "zlib":
                items = [zlib.decompressobj().decompress(item, size + 1) for item in items]
            return np.stack([np.frombuffer(item, dtype).reshape(shape) for item in items])

    return Lazy((len(values), *shape), dtype, read)


def _detect(probe: Probe) -> bool:
    return probe.is_folder and version_folder(probe.path) is not None


IMPORTERS = (Importer("rlds", _detect, TfdsFolder),)
