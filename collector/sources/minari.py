"""Minari datasets, stored as HDF5, Arrow or Parquet."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from collector.errors import ConversionError
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.arrow import open_arrow
from collector.formats.containers.images import decoded
from collector.formats.containers.lazy import (
    Columns,
    LazyColumn,
    join,
    length,
    mapped,
    meant,
    packets_of,
    reshaped,
    squeezed,
    view,
    with_packets,
)
from collector.formats.containers.path import SourcePath
from collector.schema.changed_spaces import space_leaves
from collector.schema.meaning import from_json
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, EpisodeAt, Episodes, Options, Source, metadata_of

_DERIVED = re.compile(r"id|seed|total_steps|rewards_(max|min|mean|std|sum)")
#: The key under which our own export states the meanings of infos.
MEANINGS = "collector_meanings"
_USED = {MEANINGS, "observation_space", "action_space", "env_spec", "data_format", "jpeg_encoding"}
_USED |= {"total_episodes", "total_steps", "dataset_size", "dataset_id", "minari_version"}
_JPEG = "The frames are stored as JPEG, which is lossy: they are decoded as they are."


def data_folder(location: SourcePath) -> SourcePath | None:
    """The folder with the data, given it, the dataset's folder or a file in it."""
    if location.name in ("metadata.json", "main_data.hdf5"):
        location = location.parent
    for folder in (location / "data", location):
        if (folder / "metadata.json").is_file():
            described = (folder / "metadata.json").json()
            if isinstance(described, dict) and {"data_format", "minari_version"} & described.keys():
                return folder
        elif (folder / "main_data.hdf5").is_file():
            return folder
    return None


def parse_space(described: Any) -> spaces.Space[Any] | None:
    """Build the space that Minari describes; None for one of varying shape."""
    described = json.loads(described) if isinstance(described, str) else described
    kind = (described or {}).get("type")
    if kind == "Box":
        dtype, shape = np.dtype(described["dtype"]), tuple(described["shape"])
        low, high = (np.broadcast_to(np.array(described[k], dtype), shape) for k in ("low", "high"))
        return spaces.Box(low, high, shape, dtype.type)
    if kind == "Discrete":
        return spaces.Discrete(described["n"], start=described.get("start", 0))
    if kind == "MultiDiscrete":
        dtype, start = np.dtype(described.get("dtype", "int64")), described.get("start")
        return spaces.MultiDiscrete(described["nvec"], dtype.type, start=start)
    if kind == "MultiBinary":
        return spaces.MultiBinary(described["n"])
    if kind == "Text":
        options = {key: described[key] for key in ("min_length", "charset") if key in described}
        return spaces.Text(described["max_length"], **options)
    if kind == "Dict":
        members: Any = [(key, parse_space(item)) for key, item in described["subspaces"].items()]
        return None if any(item is None for _, item in members) else spaces.Dict(members)
    if kind == "Tuple":
        members = [parse_space(item) for item in described["subspaces"]]
        return None if any(item is None for item in members) else spaces.Tuple(members)
    return None


class Minari(Source):
    def __init__(self, location: SourcePath, options: Options) -> None:
        super().__init__(location, "minari", SHIFTS["from-final"])
        self._folder = data_folder(location) or (location / "data")
        self._file = location if location.is_file() else self._folder / "main_data.hdf5"
        if location.name == "metadata.json":
            self._file = self._folder / "main_data.hdf5"
        metadata = self._folder / "metadata.json"
        described: dict[str, Any] = metadata.json() if metadata.is_file() else {}
        self._is_hdf5 = described.get("data_format", "hdf5") == "hdf5"
        if self._is_hdf5:
            with hdf5.open_file(self._file) as root, self._file.reading():
                described = {**root.attrs, **described}  # older releases keep it in the file
                names = [name for name in root if re.fullmatch(r"episode_\d+", name)]
            self._names = sorted(names, key=lambda name: int(name.rpartition("_")[2]))
        else:
            self._names = [f.name for f in self._folder.folders() if f.name.isdigit()]
        self.count = len(self._names)
        with metadata.reading():
            self.observation_space = parse_space(described.get("observation_space"))
            self.action_space = parse_space(described.get("action_space"))
            self._meanings = {k: from_json(v) for k, v in described.get(MEANINGS, {}).items()}
            spec = described.get("env_spec")
            self.env_spec = json.loads(spec) if isinstance(spec, str) else spec
        if self.count != described.get("total_episodes", self.count):
            self.notes.append(
                f"The metadata counts {described['total_episodes']} episodes, but {self.count} "
                "are there."
            )
        self.card = metadata_of({k: v for k, v in described.items() if k not in _USED}, self.notes)

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with self.opened() as episode_at:
            for position in self._positions(start, stop):
                with ExitStack() as stack:
                    yield (
                        episode_at(position) if episode_at else self._arrow_episode(position, stack)
                    )

    @contextmanager
    def opened(self) -> Iterator[EpisodeAt | None]:
        if not self._is_hdf5:
            yield None
            return
        with hdf5.open_file(self._file) as root:
            yield partial(self._hdf5_episode, root)

    def _hdf5_episode(self, root: Any, position: int) -> Episode:
        with self._file.reading(self._names[position]):
            group = root[self._names[position]]
            attributes = dict(group.attrs)
        arrays = hdf5.arrays_of(self._file, group, encoded=True)
        columns = arrays.columns.items()
        arrays.columns = {re.sub(r"/_index_(\d+)", r"/\1", n): c for n, c in columns}
        return self._episode(position, self._file, arrays, attributes)

    def _arrow_episode(self, position: int, stack: ExitStack) -> Episode:
        folder = self._folder / self._names[position]
        files = [file for file in folder.files() if file.suffix in (".arrow", ".parquet")]
        if not files:
            raise ConversionError(f"{folder} has no part-0.arrow or part-0.parquet. Restore it.")
        parts = [stack.enter_context(open_arrow(file)) for file in files]
        arrays = parts[0]
        with folder.reading():
            arrays.columns = {n: join(*(p.columns[n] for p in parts)) for n in arrays.columns}
        arrays.columns.pop("episode_id", None)
        metadata = folder / "metadata.json"
        attributes = metadata.json() if metadata.is_file() else {}
        return self._episode(position, files[0], arrays, attributes)

    def _episode(
        self, position: int, file: SourcePath, arrays: NamedArrays, attributes: dict[str, Any]
    ) -> Episode:
        label, notes = f"{self.name}, episode {self._names[position]}", arrays.notes()
        leaves = space_leaves(self.observation_space, "observations")
        leaves.update(space_leaves(self.action_space, "actions"))
        for name, column in arrays.columns.items():
            arrays.columns[name] = _restored(file, name, column, leaves.get(name), notes)
        # The members of a tuple are observ/0, observ/1; those of a dict keep their own names.
        is_tuple = isinstance(self.observation_space, spaces.Tuple) or (
            self.observation_space is None and "observations/0" in arrays.columns
        )
        observations = arrays.pop_tree("observations", "observ", "observ/" * is_tuple)
        reward = arrays.pop("rewards", label)
        if reward.dtype.kind in "biu":  # the dtype follows each episode's values
            reward = mapped(reward, lambda values: values.astype(np.float64), np.float64)
        count = length(next(iter(observations.values()), reward)) - 1

        def unpadded(column: LazyColumn) -> LazyColumn:  # Arrow and Parquet add a row of filler.
            return view(column, 0, count) if length(column) == count + 1 else column

        actions = {n: unpadded(c) for n, c in arrays.pop_actions("actions", label).items()}
        steps = Steps(observations, actions, unpadded(reward))
        terminated, truncated = (
            bool(squeezed(arrays.pop(name, label))[max(count - 1, 0) : count].any())
            for name in ("terminations", "truncations")
        )
        self._add_infos(steps, arrays.columns, count, notes)
        seed = attributes.get("seed")
        stated = {key: value for key, value in attributes.items() if not _DERIVED.fullmatch(key)}
        metadata = metadata_of(stated, notes)
        columns = align(steps, "from-final", label, notes)
        seed = int(seed) if isinstance(seed, int | np.integer) else None
        return Episode(columns, position, label, (terminated, truncated), notes, metadata, seed)

    def _add_infos(self, steps: Steps, rest: Columns, count: int, notes: list[str]) -> None:
        uneven = []
        for name, column in rest.items():
            key = f"info/{name.removeprefix('infos/')}"
            if length(column) == count + 1:
                meaning = self._meanings.get(name)
                steps.infos[key] = column if meaning is None else meant(column, meaning)
            elif length(column) == count:  # only the steps have it, not the reset
                steps.outcomes[key] = column
            else:
                uneven.append(name)
        notes += left_out(uneven, "not one value a step")


def _restored(
    file: SourcePath, name: str, column: LazyColumn, space: Any, notes: list[str]
) -> LazyColumn:
    """The column as its space describes it. What is stored tells whether it is JPEG."""
    shape = getattr(space, "shape", None)
    if not length(column):
        return column
    if column.dtype.kind == "O" or (
        shape is not None
        and len(shape) > 1
        and column.dtype == np.uint8
        and len(column.shape) == 2
        and column.shape[1] != np.prod(shape)
    ):
        column = decoded(file, name, column)
        notes.append(_JPEG)
    elif file.suffix != ".hdf5" and column.dtype == np.uint8 and len(column.shape) > 2:
        notes += [_JPEG] if space is not None else []
    if (
        shape is not None
        and column.shape[1:] != shape
        and np.prod(column.shape[1:]) == np.prod(shape)
    ):
        column = reshaped(column, shape)
    # A null is the filler of the last row, or a missing info.
    return with_packets(mapped(column, np.ma.getdata), packets_of(column))


def _detect(probe: Probe) -> bool:
    path = probe.path
    if (probe.is_folder or path.name in ("metadata.json", "main_data.hdf5")) and data_folder(path):
        return True
    if probe.file is None or probe.container != "hdf5" or "episode_0" not in probe.names:
        return False
    with hdf5.open_file(probe.file) as root, probe.file.reading():
        return "terminations" in root["episode_0"]


IMPORTERS = (Importer("minari", _detect, Minari),)
