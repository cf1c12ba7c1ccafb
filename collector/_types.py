"""Type aliases that the whole package uses."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
#: Arrays by column name, with time as the first axis.
Arrays: TypeAlias = dict[str, Array]
#: Arrays by name, with the windows of a batch as the first axis.
Batch: TypeAlias = dict[str, Array]
#: A local path or a URL.
PathOrUrl: TypeAlias = str | os.PathLike[str]
#: Passed to fsspec for a URL.
StorageOptions: TypeAlias = Mapping[str, Any] | None
#: A parsed JSON value. Its readers check its structure, so the type checker does not.
Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Json]
#: The argument `progress`: called with the count so far, and the total where it is known.
Progress: TypeAlias = Callable[[int, int | None], None]
