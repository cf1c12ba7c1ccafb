"""Whether fresh values are those that are stored, but for rounding and lossy codecs."""

import math

import numpy as np

from collector._types import Array
from collector.dataset.index_view import StoredEpisode
from collector.formats.frames.packets import psnr_of
from collector.schema.columns import Column

#: In dB. The stored figure is that of a sample of the shard's frames.
_PSNR_SLACK = 6
#: In dB, for frames whose loss was not measured.
_USUAL_PSNR = 32
#: The error that floats may have, as a share of their size. Another device rounds otherwise.
_TOLERANCE = 1e-3


def as_close_as(psnr: float, given: Array, stored: Array) -> bool:
    """For frames that were stored with a loss of `psnr`."""
    return psnr_of(float(np.square(stored.astype(np.float32) - given).mean())) > psnr - _PSNR_SLACK


def about_the_same(episode: StoredEpisode, column: Column, start: int, given: Array) -> bool:
    """Compare rows from `start` on, which have the column's dtype and shape."""
    stored = episode.read([column], start, start + len(given))[column.name]
    if (psnr := episode.psnr(column)) != math.inf:
        return as_close_as(psnr or _USUAL_PSNR, given, stored)
    if column.dtype.kind != "f":
        return np.array_equal(given, stored)
    finite = np.isfinite(stored)
    if not np.array_equal(given[~finite], stored[~finite], equal_nan=True):
        return False
    old, new = stored[finite].astype(np.float64), given[finite].astype(np.float64)
    share = max(_TOLERANCE, 2 * float(np.finfo(column.dtype).eps))
    return bool(np.linalg.norm(new - old) <= share * np.linalg.norm(old))
