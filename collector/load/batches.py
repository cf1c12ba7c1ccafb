"""From drawn rows to a batch. Nothing here refers to a loader, so threads keep none alive."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Batch
from collector.devices.device import Device
from collector.devices.libraries import NUMPY, library_of
from collector.load.reconciling import Reconciler
from collector.read.batch_memory import BatchMemory, JoinedMemory
from collector.read.resources import ReadResources
from collector.storage.pool import Pool
from collector.window.finishing import Finishing
from collector.window.offer import Offer
from collector.window.rows import CHANCE, RowPlan, add
from collector.window.windows import Draw

#: What was drawn from each dataset; None where that was nothing.
Draws = Sequence[Draw | None]


class Unlike:
    """How the datasets of a mixture are read where each has its own windows, columns or transform.

    It is made anew when their columns change.
    """

    def __init__(
        self,
        plans: Sequence[RowPlan],
        finishings: Sequence[Finishing],
        places: Sequence[str],
        fills_missing: bool,
    ) -> None:
        self.plans, self.finishings = plans, finishings
        self._places, self._fills_missing = places, fills_missing
        self._reconciler: Reconciler | None = None

    def reconciler(self, sample: Callable[[int], Batch]) -> Reconciler:
        """`sample` gives a window of a dataset, as it comes from its transform."""
        if self._reconciler is None:
            optional = {c.name for plan in self.plans for c in plan.columns if c.optional}
            samples = list(map(sample, range(len(self.plans))))
            self._reconciler = Reconciler(samples, self._places, optional, self._fills_missing)
        return self._reconciler


class BatchReader(NamedTuple):
    """Reads the batches of one state of the datasets. `resources` has an item for each.

    With `unlike`, `plan` is that of the dataset with the largest windows.
    """

    offers: Sequence[Offer]
    resources: Sequence[ReadResources]
    plan: RowPlan
    pool: Pool
    memory: BatchMemory
    #: Set where some columns may be gathered on it. A batch then has arrays of both places.
    device: Device | None = None
    unlike: Unlike | None = None

    def read(self, draws: Draws, seed: Sequence[int]) -> Batch:
        if self.device is None:
            return self._read_all(draws, seed)
        with self.device.working():
            return self._read_all(draws, seed)

    def _read_all(self, draws: Draws, seed: Sequence[int]) -> Batch:
        if len(draws) == 1 and draws[0] is not None and self.unlike is None:
            return self._read(0, draws[0])
        drawn = [(number, draw) for number, draw in enumerate(draws) if draw is not None]
        parts, memory = [], JoinedMemory(self.memory, sum(len(draw.row) for _, draw in drawn))
        for number, draw in drawn:
            memory.begin_part(len(draw.row))
            parts.append(
                self._read(number, draw, memory)
                if self.unlike is None
                else self._read_unlike(self.unlike, number, draw, seed, memory)
            )
            if self.plan.indices and len(draws) > 1:
                add(parts[-1], {"dataset_index": np.full(len(draw.row), number)})
        if len(parts) == 1:
            return parts[0]
        return {name: _join([part[name] for part in parts], memory) for name in parts[0]}

    def amend(self, batch: Batch, old: Draws, new: Draws) -> Batch:
        """Turn the batch of `old` into that of `new`, reading only the windows that differ.

        Both must name as many windows by their first rows, and nothing may be text or metadata.
        """
        at = 0
        for number, (was, draw) in enumerate(zip(old, new, strict=True)):
            if was is None or draw is None:
                continue
            differ = (was.episode != draw.episode) | (was.row != draw.row)
            extras = draw.extras or {}
            if CHANCE in extras and was.extras:
                differ |= (was.extras[CHANCE] != extras[CHANCE]).any(1)
            if len(changed := np.flatnonzero(differ)):
                changed_extras = {name: values[changed] for name, values in extras.items()}
                again = self._read(
                    number, Draw(draw.episode[changed], draw.row[changed], changed_extras)
                )
                for name, values in again.items():
                    batch[name][at + changed] = values
            for name, values in extras.items():
                if name != CHANCE:
                    batch[name][at : at + len(values)] = values
            at += len(draw.row)
        return batch

    def _read(self, number: int, draw: Draw, memory: BatchMemory | None = None) -> Batch:
        plan = self.plan if self.unlike is None else self.unlike.plans[number]
        resources = self.resources[number]
        resources = resources if memory is None else resources._replace(memory=memory)
        return plan.read(self.offers[number], draw, resources)

    def _read_unlike(
        self, unlike: Unlike, number: int, draw: Draw, seed: Sequence[int], memory: BatchMemory
    ) -> Batch:
        def read(number: int, draw: Draw, memory: BatchMemory | None = None) -> Batch:
            part, finishing = self._read(number, draw, memory), unlike.finishings[number]
            return finishing(part, (*seed, number + 1)) if finishing else part

        def sample(number: int) -> Batch:
            first, extras = np.zeros(1, np.int64), draw.extras or {}
            extras = {name: np.zeros((1, *v.shape[1:]), v.dtype) for name, v in extras.items()}
            start = self.offers[number].windows.starts[:1]
            if draw.row.ndim > 1:
                first, start = (np.repeat(a, draw.row.shape[1])[None] for a in (first, start))
            return read(number, Draw(first, start, extras))

        return unlike.reconciler(sample).reconciled(read(number, draw, memory))


def _join(arrays: list[Array], memory: JoinedMemory) -> Any:
    if there := [array for array in arrays if library_of(array) is not NUMPY]:
        library = library_of(there[0])
        moved = [library.like(a, there[0]) if library_of(a) is NUMPY else a for a in arrays]
        return library.xp.concatenate(moved)
    first, kinds = arrays[0], {array.dtype.kind for array in arrays}
    alike = len(kinds) == 1 or kinds in ({"i", "f"}, {"U", "O"})
    if not alike or len({array.shape[1:] for array in arrays}) > 1:
        # Metadata, whose values keep the types that they have in each dataset.
        return np.fromiter((value for array in arrays for value in array.tolist()), object)
    if len({array.dtype for array in arrays}) > 1 or first.dtype.kind not in "biuf":
        return np.concatenate(arrays)
    return memory.joined(arrays)


def make_batch(
    reader: BatchReader, draws: Draws, finishing: Finishing | None, seed: Sequence[int]
) -> Any:
    batch = reader.read(draws, seed)
    return finishing(batch, seed) if finishing else batch
