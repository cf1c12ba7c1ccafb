"""D4RL's flat arrays, and OGBench's, which have no rewards."""

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import Columns, block_rows, length, squeezed
from collector.formats.containers.path import SourcePath
from collector.sources.align import Steps
from collector.sources.flat import (
    ENDS_TERMINATED,
    ENDS_TRUNCATED,
    ENDS_UNKNOWN,
    FlatSource,
)
from collector.sources.importer import Importer, Probe
from collector.sources.source import Options

NAMES = {"observations", "next_observations", "actions", "rewards", "terminals", "timeouts"}
TERMINALS = {
    "terminated": "the environment terminated there",
    "truncated": "a time limit ended the episode",
    "end": "the episode ended, for either reason",
    "ignore": "the episode went on, as in AntMaze",
}


def jumps(observations: Columns, following: Columns) -> Array:
    """The rows whose next observation is not the observation of the next row."""
    found = [np.zeros(0, np.int64)]
    for name, column in observations.items():
        rows, step = length(column), block_rows(column)
        for start in range(0, rows - 1, step):
            stop = min(start + step, rows - 1)
            here, there = following[name][start:stop], column[start + 1 : stop + 1]
            if here.dtype != there.dtype and here.dtype.kind == there.dtype.kind == "f":
                narrow = min(here.dtype, there.dtype, key=lambda dtype: dtype.itemsize)
                here, there = here.astype(narrow), there.astype(narrow)
            differs = np.ma.filled((here != there) & ((here == here) | (there == there)), False)
            found.append(start + np.flatnonzero(differs.reshape(stop - start, -1).any(axis=1)))
    return np.unique(np.concatenate(found))


def check_following(observations: Columns, following: Columns, where: object) -> None:
    for name, column in observations.items():
        if name not in following or following[name].shape != column.shape:
            found = following[name].shape if name in following else "none"
            raise ConversionError(
                f"{where}: the observation {name!r} has shape {column.shape}, but its next "
                f"observations have {found}. They must agree."
            )


class D4RL(FlatSource):
    uses = ("terminals", "boundaries")

    def __init__(self, file: SourcePath, options: Options, format: str = "d4rl") -> None:
        self._meaning, self._boundaries = options.terminals, options.boundaries
        self._trust_next = True
        super().__init__(file, format)

    def _steps(self, arrays: NamedArrays) -> Steps:
        terminals = arrays.columns.pop("terminals", None)
        arrays.columns.pop("timeouts", None)
        observations = arrays.pop_observations("observations", self.file)
        actions = arrays.pop_actions("actions", self.file)
        reward = arrays.pop("rewards", self.file) if "rewards" in arrays.names() else None
        following = arrays.pop_tree("next_observations", "observ")
        steps = Steps(observations, actions, reward)
        if following and self._trust_next:
            check_following(observations, following, self.file)
            steps.final = following
        if self._meaning == "ignore" and terminals is not None:
            steps.outcomes["info/terminals"] = squeezed(terminals)
        rows = length(next(iter(observations.values())))
        return self._with_infos(self._checked(steps, rows), arrays, rows)

    def _scan(self, arrays: NamedArrays) -> None:
        flags = NamedArrays(dict(arrays.columns), pickled=arrays.pickled)
        steps = self._steps(arrays)
        rows = length(next(iter(steps.observations.values())))
        terminals = self._flags(flags, "terminals", rows)
        timeouts = self._flags(flags, "timeouts", rows) if "timeouts" in flags.names() else None
        breaks = None if steps.final is None else jumps(steps.observations, steps.final)
        self._meaning = meaning = self._meaning or self._infer(terminals, timeouts, breaks, rows)
        if meaning == "ignore":
            terminals = terminals[:0]
            self.notes.append("'terminals' ends no episode: it is kept as info/terminals.")
        timeouts = terminals[:0] if timeouts is None else timeouts
        ends = np.union1d(terminals, timeouts)
        unflagged = ends[:0] if breaks is None else self._unflagged(breaks, ends, rows)
        ends = np.union1d(ends, unflagged)
        terminal, timeout = np.isin(ends, terminals), np.isin(ends, timeouts)
        endings = np.where(timeout, ENDS_TRUNCATED, 0)
        if meaning == "terminated":
            endings += terminal * ENDS_TERMINATED
        elif meaning == "truncated":
            endings[terminal] = ENDS_TRUNCATED
        self._split(ends, np.where(endings == 0, ENDS_UNKNOWN, endings), rows)

    def _infer(
        self,
        terminals: Array,
        timeouts: Array | None,
        breaks: Array | None,
        rows: int,
    ) -> str:
        """What `terminals` means, where the file itself shows it."""
        repeats = terminals[:-1][np.diff(terminals) == 1]
        if breaks is not None:  # a reset after the flag makes it a true one-step episode
            repeats = np.setdiff1d(repeats, breaks)
        if len(repeats) and 4 * len(repeats) >= len(terminals):
            # A reset would restart the clock, so evenly spaced time limits rule resets out.
            gaps = () if timeouts is None else np.diff(timeouts, prepend=-1)
            if len(gaps) >= 2 and np.ptp(gaps) <= 1:
                self.notes.append(
                    "'terminals' comes in runs between evenly spaced 'timeouts', as in AntMaze, "
                    "so the episodes were split on 'timeouts' alone (--terminals overrides)."
                )
                return "ignore"
            raise ConversionError(
                f"{self.file}: 'terminals' is set in consecutive rows ({len(repeats)} of its "
                f"{len(terminals)}, first at row {repeats[0]}). These are either one-step "
                "episodes (--terminals terminated, or --terminals end) or mark a goal without a "
                "reset, as in AntMaze (--terminals ignore). Say which."
            )
        if timeouts is not None:
            return "terminated"
        if len(terminals) and self.format == "d4rl":
            self.notes.append(
                "Without 'timeouts', 'terminals' may mark time limits too. If you know what it "
                "means, say so with --terminals terminated or --terminals truncated."
            )
        elif not len(terminals) and rows and breaks is None:
            self.notes.append(
                "No row has a flag, so the file is one episode. If it was cut by a step limit, "
                "add a 'timeouts' array to it."
            )
        return "end"

    def _unflagged(self, breaks: Array, ends: Array, rows: int) -> Array:
        """The resets that only `next_observations` shows."""
        inner = ends[ends < rows - 1]
        if len(inner) and not np.isin(inner, breaks).any() and len(breaks) == 0:
            self._trust_next = False
            self.notes.append(
                "Not carried: 'next_observations'. Where an episode ends it holds the first "
                "observation of the next, not a final one."
            )
        unflagged = np.setdiff1d(breaks, ends)
        if not len(unflagged):
            return unflagged
        if self._boundaries == "flags":
            self.notes.append(
                f"Not carried: {len(unflagged)} rows of 'next_observations' that differ from the "
                "observation that follows."
            )
            return unflagged[:0]
        if self._boundaries is None and 2 * len(unflagged) > rows:
            raise ConversionError(
                f"{self.file}: in {len(unflagged)} of {rows} rows, 'next_observations' is not the "
                "following observation. Either the transitions are shuffled (--boundaries "
                "observations keeps each as an episode), or that column was processed apart "
                "(--boundaries flags splits on the flags alone). Say which."
            )
        self.notes.append(
            f"'next_observations' shows {len(unflagged)} resets that have no flag. Episodes were "
            "split there too (--boundaries flags splits on the flags alone)."
        )
        return unflagged


class OGBench(D4RL):
    def __init__(self, file: SourcePath, options: Options) -> None:
        super().__init__(file, options, "ogbench")


def _is_ogbench(probe: Probe) -> bool:
    return {"observations", "actions", "terminals"} <= probe.names


def _is_d4rl(probe: Probe) -> bool:
    return _is_ogbench(probe) and "rewards" in probe.names


IMPORTERS = (
    Importer("d4rl", _is_d4rl, D4RL, one_file=True, table_like=True),
    Importer("ogbench", _is_ogbench, OGBench, one_file=True, table_like=True),
)
