"""D4RL: one HDF5 file of flat arrays, with a row for each step."""

import h5py
import numpy as np

from collector._types import Array
from collector.errors import ConversionError, UsageError
from collector.exchange.export.base import has_final_observation, last_only
from collector.exchange.export.hdf5 import (
    Hdf5Exporter,
    chunk_rows,
    is_compressed,
    storable,
    stored_dtype,
    write_chunk,
)
from collector.formats.containers.lazy import BLOCK_BYTES, Columns, LazyColumn, blocks, length, view
from collector.schema.columns import HAS_OBSERVATION
from collector.sources import states
from collector.sources.source import Episode


class D4rlExporter(Hdf5Exporter):
    takes = ("flatten", "filename")
    shift = "actions and rewards one row earlier: row t holds the step from observation t"
    marks_first_row = False

    def _check_options(self) -> None:
        states.check_flatten(self._options)
        self._filename = self._options.get("filename", "dataset.hdf5")
        if not isinstance(self._filename, str) or "/" in self._filename or not self._filename:
            raise UsageError(f"filename must be a name without a folder, got {self._filename!r}.")

    def _plan(self, first: Episode) -> None:
        self._lose(["ids", "creation times"])
        self._lose_environment()
        self._lose_card()
        self._joined: list[str] = []
        infos = list(self._extras)
        if self._options.get("flatten"):
            observations = [self._columns[name] for name in self._observations]
            self._joined, note = states.plan_state("observations", observations)
            self._remarks.append(note)
            infos += [name for name in self._observations if name not in self._joined]
        elif len(self._observations) > 1:
            self._remarks.append(
                "observations is a group with an array for each column, but most D4RL code expects "
                "one array. --flatten (flatten=True) joins the states into one."
            )
        elif self._observations != ["observ"]:
            self._remarks.append(f"The column {self._observations[0]} is stored as observations.")
        self._infos = {f"infos/{name.removeprefix('info/')}": name for name in infos}
        if len(self._infos) < len(infos):
            raise ConversionError(
                f"Two of the columns {', '.join(infos)} would have one name in infos. Rename one."
            )
        # D4RL's own files keep `action_log_probs` and the like in the row of their action.
        self._with_action = with_action = [
            name
            for key, name in self._infos.items()
            if self._columns[name].meaning.step or key.startswith("infos/action")
        ]
        if others := [name for name in infos if name not in with_action]:
            self._remarks.append(
                f"Stored in infos beside their observation, not their action, and without their "
                f"last row: {', '.join(others)}."
            )
        if with_action:
            self._remarks.append(
                f"Stored in infos beside their action, so without their first row: "
                f"{', '.join(with_action)}."
            )
        self._with_next = has_final_observation(first)
        if not self._with_next:
            self._remarks.append(
                "There are no next_observations, because the first episode lacks its final one."
            )
        self._buffers: dict[str, list[Array]] = {}
        self._buffered = 0

    def _review(self, episode: Episode) -> None:
        self._review_ending(episode, unknown="timeouts", cut="timeouts")
        self._lose_record(episode, "seed", "group", "metadata")
        if has_final_observation(episode) != self._with_next:
            self._count(
                "The last of next_observations only repeats the observation before"
                if self._with_next
                else "Not carried: the final observation"
            )

    def _write(self, episode: Episode, columns: Columns) -> None:
        steps = episode.steps
        if self._joined:
            observations = {"observations": states.joined(columns, self._joined)}
        elif len(self._observations) == 1:
            observations = {"observations": columns[self._observations[0]]}
        else:
            observations = {f"observations/{name}": columns[name] for name in self._observations}
        for key, column in observations.items():
            self._append(column, steps, {key: 0} | ({f"next_{key}": 1} if self._with_next else {}))
        for name in self._actions:
            self._append(columns[name], steps, {"actions" + name.removeprefix("action"): 1})
        self._append(columns["reward"], steps, {"rewards": 1})
        terminated, truncated = episode.ending
        # Flags are the only boundaries, so every last row needs one.
        self._append(last_only(steps, terminated), steps, {"terminals": 0})
        self._append(last_only(steps, truncated or not terminated), steps, {"timeouts": 0})
        for key, name in self._infos.items():
            self._append(columns[name], steps, {key: int(name in self._with_action)})
        if self._with_next and HAS_OBSERVATION in columns:
            self._append(columns[HAS_OBSERVATION], steps, {"infos/has_next_observation": 1})

    def _append(self, column: LazyColumn, steps: int, firsts: dict[str, int]) -> None:
        """Add `steps` rows to each array, from its own first row, reading `column` only once."""
        lowest = min(firsts.values())
        column = view(column, lowest, max(firsts.values()) + steps)
        firsts = {key: first - lowest for key, first in firsts.items()}
        for start, block in blocks(column):
            size = block.nbytes
            if column.dtype.kind == "U":  # so that one long text does not widen the whole buffer
                block = block.astype(object)
                size = sum(map(len, block.flat)) + 64 * block.size
            for key, first in firsts.items():
                if key not in self._buffers:
                    # A part's chunks line up with those of the whole file, so they can be copied.
                    lead = (self.steps - steps) % chunk_rows(block) if is_compressed(block) else 0
                    self._buffers[key] = [np.zeros((lead, *block.shape[1:]), block.dtype)]
                self._buffers[key].append(block[max(first - start, 0) : first + steps - start])
            self._buffered += (size + 128) * len(firsts)
            if self._buffered > 4 * BLOCK_BYTES:
                self._write_buffers(everything=False)

    def _write_buffers(self, everything: bool) -> None:
        for key, pieces in self._buffers.items():
            rows = np.concatenate(pieces)
            compressed = is_compressed(rows)
            count = len(rows) - (
                len(rows) % chunk_rows(rows) if compressed and not everything else 0
            )
            pieces[:], rows = [rows[count:].copy()], rows[:count]
            dataset = _extend(self._current(), key, rows, count)
            if compressed:
                self._compress(dataset, len(dataset) - count, rows)
            elif rows.size:
                dataset[len(dataset) - count :] = storable(key, rows)
        self._buffered = 0

    def _flush(self) -> None:
        self._write_buffers(everything=True)
        self._buffers.clear()
        super()._flush()

    def _append_part(self, file: h5py.File, part: h5py.File) -> None:
        keys: list[str] = []
        part.visit(keys.append)
        for key in keys:
            if not isinstance(source := part[key], h5py.Dataset):
                continue
            at, step = len(file[key]) if key in file else 0, source.chunks[0]
            lead = at % step if source.compression else 0
            target = _extend(file, key, source, len(source) - lead)
            if source.compression:
                if lead:
                    shared = source[lead:step]
                    target[at : at + len(shared)] = shared
                for row in range(step if lead else 0, len(source), step):
                    _, chunk = source.id.read_direct_chunk((row,) + (0,) * (source.ndim - 1))
                    write_chunk(target, at - lead + row, chunk)
            elif source.size:
                for start, block in blocks(source):
                    target[at + start : at + start + len(block)] = block

    def _finish(self) -> None:
        self._assemble(self._filename)


def _extend(file: h5py.File, key: str, like: LazyColumn, rows: int) -> h5py.Dataset:
    """Return the array `key`, made if need be, with `rows` more rows."""
    if key not in file:
        shape = like.shape[1:]
        file.create_dataset(
            key,
            (0, *shape),
            stored_dtype(like),
            maxshape=(None, *(n or None for n in shape)),
            chunks=(chunk_rows(like), *(n or 1 for n in shape)),
            compression="gzip" if is_compressed(like) else None,
        )
    dataset = file[key]
    dataset.resize(length(dataset) + rows, axis=0)
    return dataset
