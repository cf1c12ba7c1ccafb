"""Turning the cells of a text table into arrays, without guessing."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from collector._types import Array

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}
_BOOLS = {"true": True, "false": False, "yes": True, "no": False, "wahr": True, "falsch": False}
_BOOLS |= {"vrai": True, "faux": False, "verdadero": True, "falso": False}
_WRAPPED = re.compile(r"(?:[\w.]*(?:array|tensor)|np\.\w+)\((.*?)(?:,\s*\w+=.*)?\)", re.S)
_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. ']\d{3})+),\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,}|([ ']\d{3})+(\.\d+)?)")


class CellError(ValueError):
    """The cell at `index` is wrong. The message continues "the value ... "."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def decimal_sign(cells: Sequence[str]) -> str | None:
    """The sign that these cells show to be the decimal one; None if they do not."""
    cells = [unicodedata.normalize("NFKC", cell).strip() for cell in cells if cell]
    comma = any(_COMMA.fullmatch(c) and not _THOUSANDS.fullmatch(c) for c in cells)
    point = any(
        re.fullmatch(r"[-+]?[\d,]*\.\d+([eE][-+]?\d+)?", c)
        and not _THOUSANDS.fullmatch(c.replace(".", ","))
        for c in cells
    )
    return None if comma == point else "," if comma else "."


def value_of(cell: Any, decimal: str | None) -> Any:
    """A cell as a bool, a number or nested lists; None if empty. Raises ValueError for text."""
    if not isinstance(cell, str):
        return [value_of(item, ".") for item in cell] if isinstance(cell, list) else cell
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()
    if text.lower() in _EMPTY:
        return None
    if text.lower() in _BOOLS:
        return _BOOLS[text.lower()]
    if wrapped := _WRAPPED.fullmatch(text):
        return value_of(wrapped[1], ".")
    if text[0] == "[" or (text[0] == "(" and "," in text):
        return _vector(text)
    if decimal == ",":
        if "." in text and not re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?", text):
            raise ValueError("has a decimal point, but the file has decimal commas")
        text = re.sub(r"[. '](?=\d{3})", "", text).replace(",", ".")
    elif _THOUSANDS.fullmatch(text) and decimal is None:
        raise ValueError("may have a decimal or a thousands comma: say which with --decimal")
    elif _GROUPED.fullmatch(text) or _THOUSANDS.fullmatch(text):
        text = re.sub(r"[, ']", "", text)
    if "_" not in text:
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
    raise ValueError("is not a number")


def _vector(text: str) -> list[Any]:
    """A list as JSON, Python or numpy prints it."""
    if "..." in text:
        raise ValueError("was shortened with '...' when it was printed, so its numbers are lost")
    with suppress(ValueError):
        return cast(list[Any], value_of(json.loads(text), "."))
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[\[\]()]|[^\s,\[\]()]+", re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)):
        if token in "[(":
            stack.append([])
        elif token in "])" and len(stack) > 1:
            inner = stack.pop()
            stack[-1].append(inner)
        else:
            stack[-1].append(value_of(token, "."))
    if len(stack) > 1 or len(stack[0]) != 1:
        raise ValueError("is not a list of numbers")
    return cast(list[Any], stack[0][0])


def is_number(cell: Any) -> bool:
    """Whether the cell is meant as a number, a flag or a list, even a malformed one."""
    try:
        return value_of(cell, ",") is not None
    except ValueError:
        pass
    try:
        return value_of(cell, ".") is not None
    except ValueError:
        return isinstance(cell, str) and re.match(r"\s*\[[\s\[]*[-+\d]", cell) is not None


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


def composed(text: str) -> str:
    """Without outer spaces, and with accents joined to their letters, as macOS does not."""
    return unicodedata.normalize("NFC", text.strip())


def as_text(cells: Sequence[Any]) -> Array:
    return np.array(["" if cell is None else composed(str(cell)) for cell in cells], object)


def as_numbers(cells: Sequence[Any], decimal: str | None) -> Array | None:
    """The cells as one array, masked where they are empty; None if all of them are."""
    if (quick := _plain_numbers(cells, decimal)) is not None:
        return quick
    values: list[Any] = []
    known: dict[str, Any] = {}
    for index, cell in enumerate(cells):
        try:
            if isinstance(cell, str) and cell not in known:
                known[cell] = value_of(cell, decimal)
            values.append(known[cell] if isinstance(cell, str) else value_of(cell, decimal))
        except ValueError as error:
            raise CellError(index, str(error)) from None
    present = [index for index, value in enumerate(values) if value is not None]
    if not present:
        return None
    found = _array([values[index] for index in present], present)
    if len(present) == len(values):
        return found
    array = np.ma.masked_array(np.zeros((len(values), *found.shape[1:]), found.dtype), True)
    array[present] = found
    return array


def _plain_numbers(cells: Sequence[Any], decimal: str | None) -> Array | None:
    """What programs write, at numpy's speed."""
    with suppress(ValueError, OverflowError, TypeError):
        if not isinstance(cells[0], str):
            array = np.array(cells)
            exact = array.dtype.kind != "f" or not (np.abs(array) >= 2**63).any()
            return array if array.dtype.kind in "biuf" and exact else None
        joined = "".join(cells)
        if "_" in joined or (decimal == "," and "." in joined):
            return None
        if not re.search(r"[.eEnN]", joined):
            return np.fromiter(map(int, cells), np.int64, len(cells))
        return np.fromiter(map(float, cells), np.float64, len(cells))
    return None


def _array(values: list[Any], indices: list[int]) -> Array:
    with suppress(ValueError, TypeError, OverflowError):
        if all(type(value) is int for value in values):
            return np.array(values, np.uint64 if max(values) >= 2**63 else np.int64)
        array = np.array(values)
        # A null inside a list is how JSON writers spell NaN.
        return array if array.dtype.kind in "biuf" else np.array(values, np.float64)
    shape = None
    for index, value in zip(indices, values, strict=True):
        try:
            of_cell = np.array(value, np.float64).shape
        except (ValueError, TypeError, OverflowError):
            raise CellError(index, "is not numbers of one shape") from None
        shape = of_cell if shape is None else shape
        if of_cell != shape:
            raise CellError(index, f"has shape {of_cell}, but the rows above have {shape}")
    raise CellError(indices[0], "begins a run of integers that do not fit in 64 bits")
