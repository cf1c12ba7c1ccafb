"""The HDF5 store of stable-worldmodel."""

import numpy as np

from collector._args import counted
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.lazy import blocks, length, squeezed, whole
from collector.formats.containers.path import SourcePath
from collector.sources.align import Steps
from collector.sources.flat import ENDS_TRUNCATED, ENDS_UNKNOWN, FlatSource
from collector.sources.importer import Importer, Probe
from collector.sources.source import Options

_COUNTERS = ("step_idx", "ep_idx", "episode_idx", "id")


class StableWorldModel(FlatSource):
    alignment = "mixed"

    def __init__(self, file: SourcePath, options: Options) -> None:
        super().__init__(file, "stable_worldmodel")

    def _steps(self, arrays: NamedArrays) -> Steps:
        for name in ("ep_len", "ep_offset", "terminated", "truncated", *_COUNTERS):
            arrays.columns.pop(name, None)
        actions = arrays.pop_actions("action", self.file)
        steps = Steps({}, actions, arrays.columns.pop("reward", None))
        rows = length(next(iter(actions.values())))
        for name, column in arrays.columns.items():
            if length(column) != rows:
                arrays.scalars[name] = None
            else:
                (steps.infos if name.startswith("info/") else steps.observations)[name] = column
        return self._checked(steps, rows)

    def _scan(self, arrays: NamedArrays) -> None:
        index = NamedArrays(dict(arrays.columns))
        rows = length(next(iter(self._steps(arrays).actions.values())))
        self.starts = whole(index.pop("ep_offset", self.file)).astype(np.int64)
        lengths = self._per_row(index.pop("ep_len", self.file), "ep_len", len(self.starts))
        self.stops = self.starts + whole(lengths).astype(np.int64)
        if ((self.starts < 0) | (self.stops < self.starts) | (self.stops > rows)).any():
            raise ConversionError(
                f"{self.file}: 'ep_offset' and 'ep_len' point outside its {rows} rows. The file "
                "is incomplete; write or download it again."
            )
        if outside := rows - _covered(self.starts, self.stops):
            self.notes.append(
                f"Not carried: {counted(outside, 'row')} that 'ep_offset' and 'ep_len' put in no "
                "episode."
            )
        terminated, truncated = (
            np.isin(self.stops - 1, self._set_rows(index, name, rows))
            for name in ("terminated", "truncated")
        )
        self.endings = terminated + truncated * ENDS_TRUNCATED
        if not {"terminated", "truncated"} <= index.names():
            self.endings[self.endings == 0] = ENDS_UNKNOWN
        if "step_idx" in index.columns:
            late = np.isin(self.starts, self._set_rows(index, "step_idx", rows)).sum()
            if late:
                self.notes.append(
                    f"{late} episodes lack the row of their reset, and start at the first "
                    "observation that they have."
                )
        self.notes += left_out([n for n in _COUNTERS if n in index.columns], "counters")

    def _set_rows(self, index: NamedArrays, name: str, rows: int) -> Array:
        """The rows with a value above zero: the NaN of a reset row is none."""
        found = [np.zeros(0, np.int64)]
        if name in index.columns:
            column = squeezed(self._per_row(index.columns[name], name, rows))
            found += [start + np.flatnonzero(block > 0) for start, block in blocks(column)]
        return np.concatenate(found)


def _covered(starts: Array, stops: Array) -> int:
    """How many rows lie in at least one of the ranges."""
    order = np.argsort(starts)
    reached = np.maximum.accumulate(np.append(0, stops[order]))
    return int((reached[1:] - np.maximum(reached[:-1], starts[order])).clip(0).sum())


def _detect(probe: Probe) -> bool:
    return {"ep_len", "ep_offset"} <= probe.names


IMPORTERS = (
    Importer("stable_worldmodel", _detect, StableWorldModel, one_file=True, table_like=True),
)
