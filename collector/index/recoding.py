"""Changing one dataset's values so that they mean what another's do."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from collector._types import Array, Flags, Integers
from collector.errors import SchemaError


class Recoding(NamedTuple):
    """How one column of one dataset is made to agree with the others."""

    #: For each element, its place in the dataset's own rows.
    order: Integers | None = None
    #: For each of the dataset's own numbers of tasks, the common one.
    numbers: Integers | None = None

    def apply(self, values: Array, real: Flags) -> Array:
        """`real` has the shape of the rows. The others hold zeros, which stay."""
        if self.order is not None:
            return values.reshape(-1, len(self.order))[:, self.order].reshape(values.shape)
        numbers = np.asarray(self.numbers)
        listed = (values >= 0) & (values < len(numbers))
        listed &= real.reshape(real.shape + (1,) * (values.ndim - real.ndim))
        changed = np.where(listed, numbers.take(values.astype(np.int64), mode="clip"), values)
        if ((narrowed := changed.astype(values.dtype)) != changed).any():
            raise SchemaError(
                f"Together these datasets have {numbers.max() + 1:,} tasks, which a column of "
                f"{values.dtype} cannot number. Leave it out with columns=."
            )
        return narrowed


class Recoded(NamedTuple):
    """Columns whose values are changed when read, so that they agree with another dataset's."""

    columns: Mapping[str, Recoding]
    #: Which shards this is for; None for all.
    shards: Flags | None = None
