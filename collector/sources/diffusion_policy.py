"""The zarr replay buffer of Diffusion Policy, UMI and DP3, as a folder or a zip file."""

import re
from contextlib import AbstractContextManager

import numpy as np

from collector._args import counted
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import Columns, length, whole
from collector.formats.containers.path import SourcePath, natural_key
from collector.formats.containers.zarr import DESCRIPTIONS, open_zarr, roots_in
from collector.sources.align import Steps
from collector.sources.flat import ENDS_UNKNOWN, FlatSource
from collector.sources.importer import Importer, Probe
from collector.sources.source import Options
from collector.sources.states import joined

_ENDS = "meta/episode_ends"
_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


class ReplayBuffer(FlatSource):
    uses = ("partial",)

    def __init__(self, path: SourcePath, options: Options) -> None:
        roots = roots_in(path, _ENDS) if path.is_file() else [""]
        if len(roots) != 1:
            raise ConversionError(
                f"{path} must hold one zarr store with {_ENDS}, but holds {len(roots)}. Unpack it, "
                "and convert each store."
            )
        self._root, self._mapped = roots[0], options.maps_action
        self._partial = options.partial
        super().__init__(path, "diffusion_policy")

    def _open(self) -> AbstractContextManager[NamedArrays]:
        notes = self.notes if self.count is None else None
        return open_zarr(self.file, ("meta", "data"), self._root, notes, self._partial)

    def _steps(self, arrays: NamedArrays) -> Steps:
        data = NamedArrays(arrays.pop_tree("data", "data"))
        data.pickled = [name.removeprefix("data/") for name in arrays.pickled]
        arrays.scalars |= dict.fromkeys(name for name in arrays.columns if name != _ENDS)
        if pose := self._pose(data.columns):
            actions = {"action": joined(data.columns, pose)}
        else:
            actions = data.pop_actions("action", self.file, needed=False)
        steps = Steps({}, actions, data.columns.pop("reward", None))
        steps.observations = data.columns
        return self._checked(steps, self._rows(steps))

    def _rows(self, steps: Steps) -> int:
        return next(map(length, (steps.actions | steps.observations).values()), 0)

    def _pose(self, columns: Columns) -> list[str]:
        """The columns that UMI joins into an action where the store has none."""
        if self._mapped or any(name.partition("/")[0] == "action" for name in columns):
            return []
        robots = {found[1] for n in columns if (found := re.fullmatch(r"(robot\d+)_eef_pos", n))}
        names = (f"{robot}_{part}" for robot in sorted(robots, key=natural_key) for part in _POSE)
        return [name for name in names if name in columns]

    def _scan(self, arrays: NamedArrays) -> None:
        ends = whole(arrays.pop(_ENDS, self.file))
        pose = self._pose({n.removeprefix("data/"): c for n, c in arrays.columns.items()})
        rows = self._rows(self._steps(arrays))
        edges = np.append(0, ends).astype(np.int64)
        if ends.ndim > 1 or (edges[1:] != ends).any() or (np.diff(edges, append=rows) < 0).any():
            raise ConversionError(
                f"{self.file}: {_ENDS!r} must be whole numbers that rise, up to its {rows} rows. "
                "The store is incomplete; write or download it again."
            )
        self.starts, self.stops = edges[:-1], edges[1:]
        self.endings = np.full(len(ends), ENDS_UNKNOWN)
        if edges[-1] < rows:
            self.notes.append(
                f"Not carried: {counted(rows - int(edges[-1]), 'row')} after the last episode."
            )
        if pose:
            self.notes.append(
                f"The source has no actions. As in UMI's own loader, the action taken from a row "
                f"is that row's {', '.join(pose)}."
            )


def is_store(folder: SourcePath) -> bool:
    return any((folder / f"{_ENDS}/{name}").is_file() for name in DESCRIPTIONS)


def _detect(probe: Probe) -> bool:
    path = probe.path
    if probe.is_folder:
        return is_store(path)
    return (
        path.suffix in (".zip", ".zarr") and path.head(2) == b"PK" and bool(roots_in(path, _ENDS))
    )


IMPORTERS = (Importer("diffusion_policy", _detect, ReplayBuffer, ("umi",)),)
