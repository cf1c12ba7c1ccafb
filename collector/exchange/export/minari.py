"""Minari's HDF5 storage: a group for each episode, and `metadata.json` beside the file."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from collector._types import Array, JsonObject
from collector.errors import ConversionError, UsageError
from collector.exchange.export import minari_spaces
from collector.exchange.export.base import has_final_observation, last_only
from collector.exchange.export.hdf5 import (
    Hdf5Exporter,
    chunk_rows,
    is_compressed,
    storable,
    stored_dtype,
)
from collector.formats.containers.lazy import (
    Columns,
    LazyColumn,
    block_rows,
    blocks,
    length,
    view,
    whole,
)
from collector.schema.columns import HAS_OBSERVATION
from collector.schema.meaning import to_json
from collector.sources.minari import MEANINGS
from collector.sources.source import Episode

#: Minari refuses a version that it does not know, and older ones may take frames for JPEG.
MINARI_VERSION = "0.5.4"
_DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
_OWN_METADATA = {
    *("dataset_id", "minari_version", "data_format", "jpeg_encoding", "dataset_size"),
    *("total_episodes", "total_steps", "observation_space", "action_space", "env_spec"),
}
_STATISTICS = ("sum", "mean", "std", "min", "max")
_OWN_ATTRIBUTES = {"id", "seed", "total_steps", *(f"rewards_{name}" for name in _STATISTICS)}


class MinariExporter(Hdf5Exporter):
    takes = ("dataset_id",)
    shift = "actions and rewards one row earlier, and one fewer of them than observations"

    def _check_options(self) -> None:
        self._id = self._options.get("dataset_id", _id_of(self._folder.path))
        if not isinstance(self._id, str) or not _DATASET_ID.fullmatch(self._id):
            raise UsageError(
                f"dataset_id must look like name-v0 or namespace/name-v0, got {self._id!r}."
            )

    def _plan(self, first: Episode) -> None:
        self._lose(["ids", "creation times"])
        layout, self._paths, self._spaces = self._layout, {"reward": "rewards"}, {}
        for kind, root, declared, names in (
            ("observation", "observ", layout.observation_space, self._observations),
            ("action", "action", layout.action_space, self._actions),
        ):
            columns = {name: self._columns[name] for name in names}
            for name, column in columns.items():
                if column.text and column.shape:
                    raise ConversionError(
                        f"Column {name!r} is {column}, but Minari takes one text a step. Leave "
                        f"the column out."
                    )
            space, paths, made_up = minari_spaces.fitting_space(declared, columns, root)
            self._spaces[f"{kind}_space"] = json.dumps(minari_spaces.describe(space))
            self._paths |= {name: f"{kind}s{path}" for name, path in paths.items()}
            if made_up:
                self._remarks.append(
                    f"The source has no space for {', '.join(made_up)}, so the widest one of each "
                    f"column's dtype and shape is declared."
                )
        others = [name for name in self._columns if name not in self._paths]
        infos = {name: f"infos/{name.removeprefix('info/')}" for name in others}
        if len(set(infos.values())) < len(infos):
            raise ConversionError(
                f"Two of the columns {', '.join(infos)} would have one name in infos. Rename one."
            )
        self._paths |= infos
        if moved := [name for name in others if not name.startswith("info/")]:
            self._remarks.append(
                f"Stored in infos, in the row of their observation: {', '.join(moved)}."
            )
        self._card = {key: value for key, value in layout.card.items() if key not in _OWN_METADATA}
        self._lose([f"the card's {key}" for key in layout.card if key in _OWN_METADATA])
        for key in ("author", "author_email"):  # Minari makes a set of each.
            if key in self._card and not isinstance(self._card[key], list):
                self._card[key] = [str(self._card[key])]
        stated = [self._columns[name] for name in others if self._columns[name].stated]
        if stated:  # Minari's infos have every row, so this says which of them are made up.
            self._card[MEANINGS] = {infos[c.name]: to_json(c.meaning) for c in stated}
        self._spec = minari_spaces.spec_json(layout.env_spec) if layout.env_spec else None
        if layout.env_spec and not self._spec:
            self._remarks.append(
                "Not carried: the environment's spec, which is not enough to rebuild it."
            )

    def _review(self, episode: Episode) -> None:
        self._review_ending(episode, unknown="neither terminated nor truncated")
        self._lose_record(episode, "group")
        if episode.seed is not None and not _is_attribute(episode.seed):
            self._count("Not carried: seeds of more than 64 bits")
        for key in _attributes(episode.metadata)[1]:
            self._count(f"Not carried: the metadata {key}, which suits no Minari attribute")
        if not np.isfinite([*_statistics(whole(episode.columns["reward"])).values()]).all():
            self._count("The reward statistics (attributes rewards_*) are NaN or infinite")
        if not has_final_observation(episode):
            self._count(
                f"The last observation only repeats the one before, and Minari's users will not "
                f"look at infos/{HAS_OBSERVATION}"
            )

    def _write(self, episode: Episode, columns: Columns) -> None:
        steps, index = episode.steps, self.episodes - 1
        group = self._current().create_group(f"episode_{index}")
        group.create_group("infos")
        rewards = whole(columns["reward"])
        attributes = {**_attributes(episode.metadata)[0], "id": index, "total_steps": steps}
        if episode.seed is not None and _is_attribute(episode.seed):
            attributes["seed"] = episode.seed
        group.attrs.update(attributes | _statistics(rewards))
        for name, column in {**columns, "reward": rewards}.items():
            per_step = name == "reward" or name in self._actions
            self._store(
                group, self._paths[name], view(column, 1, steps + 1) if per_step else column
            )
        for key, flag in zip(("terminations", "truncations"), episode.ending, strict=True):
            self._store(group, key, last_only(steps, flag))

    def _store(self, group: h5py.Group, path: str, column: LazyColumn) -> None:
        if is_compressed(column):
            chunks = (min(length(column), chunk_rows(column)), *column.shape[1:])
            dataset = group.create_dataset(
                path, column.shape, column.dtype, chunks=chunks, compression="gzip"
            )
            self._compress(dataset, 0, column)
        elif length(column) <= block_rows(column):
            values = storable(path, whole(column))
            group.create_dataset(path, dtype=stored_dtype(column), data=values)
        else:
            dataset = group.create_dataset(path, column.shape, stored_dtype(column))
            for start, block in blocks(column) if dataset.size else ():
                dataset[start : start + len(block)] = storable(path, block)

    def _append_part(self, file: h5py.File, part: h5py.File) -> None:
        for name in part:
            part.copy(name, file)

    def _finish(self) -> None:
        size = self._assemble("data/main_data.hdf5")
        metadata = {
            **self._card,
            "dataset_id": self._id,
            "minari_version": MINARI_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": self.episodes,
            "total_steps": self.steps,
            "dataset_size": round(size / 1e6, 1),
            **self._spaces,
            **({"env_spec": self._spec} if self._spec else {}),
        }
        self._workspace.publish_bytes(json.dumps(metadata).encode(), "data/metadata.json")


def _statistics(rewards: Array) -> dict[str, float]:
    with np.errstate(all="ignore"):
        exact = rewards[1:].astype(np.float64)
        return {f"rewards_{name}": getattr(exact, name)() for name in _STATISTICS}


def _id_of(path: str) -> str:
    """The id that Minari finds this folder under: its place in Minari's root, or else its name."""
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    root = os.path.join(os.path.abspath(os.path.expanduser(root)), "")
    name = path.removeprefix(root) if path.startswith(root) else os.path.basename(path)
    name = re.sub(r"[^-\w/]", "_", name.replace(os.sep, "/")) or "dataset"
    return name if _DATASET_ID.fullmatch(name) else f"{name}-v0"


def _attributes(metadata: Mapping[str, Any], prefix: str = "") -> tuple[JsonObject, list[str]]:
    """Return the metadata as HDF5 attributes, nested with slashes, and the keys that do not fit."""
    kept: JsonObject = {}
    lost: list[str] = []
    for key, value in metadata.items():
        name = prefix + key
        steps = key.split("/")
        # Minari nests names at their slashes, which fails below a name that has a value.
        taken = any("/".join(steps[:depth]) in metadata for depth in range(1, len(steps)))
        if taken or not key or not key.isprintable() or name.split("/")[0] in _OWN_ATTRIBUTES:
            # The statistics of an episode that came from Minari are worked out again.
            lost += [name] * (not name.startswith("rewards_"))
        elif isinstance(value, Mapping) and value:
            more, fewer = _attributes(value, name + "/")
            kept, lost = kept | more, lost + fewer
        elif _is_attribute(value):
            kept[name] = value
        else:
            lost.append(name)
    return kept, lost


def _is_attribute(value: Any) -> bool:
    if isinstance(value, list):
        items = np.array(value, object).ravel().tolist()
        kinds = set(map(type, items))
        alike = kinds in ({float}, {bool}) or (kinds == {int} and max(map(abs, items)) < 2**63)
        texts = kinds == {str} and items == value and all(map(_is_attribute, items))
        return (alike or texts) and len(items) <= 2048
    if isinstance(value, str):
        return "\0" not in value
    return isinstance(value, float) or isinstance(value, int) and -(2**63) <= value < 2**64
