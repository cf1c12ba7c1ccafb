"""From drawn rows to a batch. Nothing here refers to a loader, so threads keep none alive."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Batch
from collector.devices.device import Device
from collector.devices.libraries import NUMPY, library_of
from collector.load.finishing import Finishing
from collector.load.offer import Offer
from collector.load.rows import CHANCE, RowPlan, add
from collector.load.windows import Draw
from collector.read.batch_memory import BatchMemory
from collector.read.resources import ReadResources
from collector.schema.columns import Column
from collector.storage.pool import Pool

#: What was drawn from each dataset; None where that was nothing.
Draws = Sequence[Draw | None]


class BatchReader(NamedTuple):
    """Reads the batches of one state of the datasets. `resources` has an item for each."""

    offers: Sequence[Offer]
    resources: Sequence[ReadResources]
    plan: RowPlan
    pool: Pool
    memory: BatchMemory
    #: Set where some columns may be gathered on it. A batch then has arrays of both places.
    device: Device | None = None

    def read(self, draws: Draws) -> Batch:
        if self.device is None:
            return self._read_all(draws)
        with self.device.working():
            return self._read_all(draws)

    def _read_all(self, draws: Draws) -> Batch:
        if len(draws) == 1 and draws[0] is not None:
            return self._read(0, draws[0])
        parts = []
        for number, draw in enumerate(draws):
            if draw is not None:
                parts.append(self._read(number, draw))
                if self.plan.indices:
                    add(parts[-1], {"dataset_index": np.full(len(draw.row), number)})
        if len(parts) == 1:
            return parts[0]
        return {name: self._join([part[name] for part in parts]) for name in parts[0]}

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

    def _read(self, number: int, draw: Draw) -> Batch:
        return self.plan.read(self.offers[number], draw, self.resources[number])

    def _join(self, arrays: list[Array]) -> Any:
        if there := [array for array in arrays if library_of(array) is not NUMPY]:
            library = library_of(there[0])
            moved = [library.like(a, there[0]) if library_of(a) is NUMPY else a for a in arrays]
            return library.xp.concatenate(moved)
        first, kinds = arrays[0], {array.dtype.kind for array in arrays}
        alike = len(kinds) == 1 or kinds in ({"i", "f"}, {"U", "O"})
        if not alike or len({array.shape[1:] for array in arrays}) > 1:
            # Metadata, whose values keep the types that they have in each dataset.
            return np.fromiter((value for array in arrays for value in array.tolist()), object)
        if len(kinds) > 1 or first.dtype.kind not in "biuf":
            return np.concatenate(arrays)
        out = self.memory.rows(Column("", first.dtype, first.shape[1:]), sum(map(len, arrays)))
        return np.concatenate(arrays, out=out)


def make_batch(
    reader: BatchReader, draws: Draws, finishing: Finishing | None, seed: Sequence[int]
) -> Any:
    batch = reader.read(draws)
    return finishing(batch, seed) if finishing else batch
