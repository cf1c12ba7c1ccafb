"""The expert npz files of Stable-Baselines' GAIL."""

import numpy as np

from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.images import decoded
from collector.formats.containers.lazy import LazyColumn, length, mapped, squeezed
from collector.formats.containers.path import SourcePath
from collector.sources.align import Steps
from collector.sources.flat import ENDS_UNKNOWN, FlatSource
from collector.sources.importer import Importer, Probe
from collector.sources.source import Options


class StableBaselines(FlatSource):
    def __init__(self, file: SourcePath, options: Options) -> None:
        super().__init__(file, "stable_baselines")

    def _steps(self, arrays: NamedArrays) -> Steps:
        for derived in ("episode_starts", "episode_returns"):
            arrays.columns.pop(derived, None)
        observation, action = arrays.pop("obs", self.file), arrays.pop("actions", self.file)
        rows = length(observation)
        if observation.dtype.kind == "U" and rows:
            observation = self._images(squeezed(observation))
        # Discrete actions are saved with shape (N, 1).
        action = squeezed(action) if action.dtype.kind in "iu" else action
        steps = Steps({"observ": observation}, {"action": action})
        steps.reward = arrays.columns.pop("rewards", None)
        return self._with_infos(self._checked(steps, rows), arrays, rows)

    def _scan(self, arrays: NamedArrays) -> None:
        flags = NamedArrays(dict(arrays.columns))
        rows = length(self._steps(arrays).actions["action"])
        starts = self._flags(flags, "episode_starts", rows)
        ends = np.append(starts[starts > 0] - 1, rows - 1)[: rows or 0]
        self._split(ends, ENDS_UNKNOWN, rows)

    def _images(self, paths: LazyColumn) -> LazyColumn:
        """Image tasks keep the paths of files, which lie in a folder beside the npz file."""

        def content(path: str) -> bytes:
            file = self.file.parent / "/".join(path.replace("\\", "/").split("/")[-2:]).lstrip("./")
            if not file.is_file():
                raise ConversionError(
                    f"{self.file} keeps its observations in image files, but {file} is missing. "
                    "Put the folder of images beside the npz file."
                )
            return file.content()

        files = mapped(paths, lambda names: np.array([content(n) for n in names], object), object)
        return decoded(self.file, "obs", files)


def _detect(probe: Probe) -> bool:
    return {"obs", "actions", "episode_starts"} <= probe.names


IMPORTERS = (
    Importer("stable_baselines", _detect, StableBaselines, one_file=True, table_like=True),
)
