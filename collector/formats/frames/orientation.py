"""The eight ways to turn and mirror a picture, by the numbers that EXIF gives them."""

from collector._types import Array

UPRIGHT = 1
ORIENTATIONS = range(1, 9)
#: Whether columns and rows are reversed, for 1 to 4. For 5 to 8 they first change places.
_REVERSALS = ((False, False), (True, False), (True, True), (False, True))


def orientation_of(transposed: bool, columns_reversed: bool, rows_reversed: bool) -> int:
    return 1 + 4 * transposed + _REVERSALS.index((columns_reversed, rows_reversed))


def shown(frame: Array, orientation: int) -> Array:
    """A view of a stored frame, as it is to be shown."""
    columns, rows = (-1 if reverse else 1 for reverse in _REVERSALS[(orientation - 1) % 4])
    return (frame.swapaxes(0, 1) if orientation > 4 else frame)[::rows, ::columns]


def turned(shape: tuple[int, ...], orientation: int) -> tuple[int, ...]:
    """The shown shape of a stored frame, or the stored shape of a shown one."""
    return (shape[1], shape[0], *shape[2:]) if orientation > 4 else shape
