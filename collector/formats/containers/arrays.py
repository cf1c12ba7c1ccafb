"""The named arrays of one file, and a bound on how many files are open at once."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, packets_of
from collector.formats.containers.path import SourcePath
from collector.formats.frames.packets import Packets

PICKLE_ADVICE = (
    "Loading a pickle can run any code, so collector never does. If you trust the file, load it "
    "yourself, then write its episodes with collector.Writer, or save plain arrays with np.savez "
    "and convert those with --from table."
)


def left_out(names: Sequence[str], why: str) -> list[str]:
    """The note for columns or attributes that are not carried; none if there are none."""
    if not names:
        return []
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return [f"Not carried ({why}): {', '.join(names[:12])}{more}."]


@dataclass
class NamedArrays:
    """Arrays by name, nested names joined with `/`, beside what cannot be a column."""

    columns: Columns = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    pickled: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    #: False where a column is decoded from its start to reach a row.
    random_access: bool = True

    def names(self) -> set[str]:
        """The top-level names, whatever they hold."""
        every = [*self.columns, *self.scalars, *self.pickled, *self.unreadable]
        return {name.partition("/")[0] for name in every}

    def notes(self) -> list[str]:
        return left_out(self.pickled, "pickled, so never loaded") + left_out(
            self.unreadable, "neither numbers nor text of one shape"
        )

    def pop(self, name: str, where: object) -> LazyColumn:
        """Remove and return a column that the format needs."""
        if name in self.pickled:
            raise ConversionError(f"{where}: {name!r} is pickled. {PICKLE_ADVICE}")
        if name not in self.columns:
            raise ConversionError(
                f"{where} has no array {name!r} of numbers; it has "
                f"{', '.join(sorted(self.names())) or 'nothing'}. Name its format with --from."
            )
        return self.columns.pop(name)

    def pop_tree(self, name: str, leaf: str, prefix: str = "") -> Columns:
        """Remove the array `name`, as `leaf`, or the arrays under it, as `prefix` + their path."""
        found = {}
        for key in list(self.columns):
            if key == name:
                found[leaf] = self.columns.pop(key)
            elif key.startswith(f"{name}/"):
                found[prefix + key[len(name) + 1 :]] = self.columns.pop(key)
        return found

    def pop_observations(self, name: str, where: object) -> Columns:
        return self.pop_tree(name, "observ") or {"observ": self.pop(name, where)}

    def pop_actions(self, name: str, where: object, *, needed: bool = True) -> Columns:
        """Unless they are `needed`, there may be no such name: a mapping can give the actions."""
        if not needed and name not in self.names():
            return {}
        return self.pop_tree(name, "action", "action/") or {"action": self.pop(name, where)}


Opener = Callable[[SourcePath], AbstractContextManager[NamedArrays]]


class OpenFiles:
    """Columns of any number of files, of which only the last few used stay open."""

    def __init__(self, opener: Opener, limit: int = 3) -> None:
        self._opener, self._limit = opener, limit
        self._open: OrderedDict[SourcePath, tuple[ExitStack, NamedArrays]] = OrderedDict()

    def arrays(self, file: SourcePath) -> NamedArrays:
        """The file's arrays, valid until other files push it out."""
        if file not in self._open:
            if len(self._open) >= self._limit:
                self._open.popitem(last=False)[1][0].close()
            stack = ExitStack()
            self._open[file] = stack, stack.enter_context(self._opener(file))
        self._open.move_to_end(file)
        return self._open[file][1]

    def columns(self, file: SourcePath) -> Columns:
        """The file's columns, which open it again when they need to."""

        def reopening(name: str, like: LazyColumn) -> LazyColumn:
            def packets(start: int, stop: int) -> Packets | None:
                read = packets_of(self.arrays(file).columns[name])
                return None if read is None else read(start, stop)

            def rows(start: int, stop: int) -> Array:
                return self.arrays(file).columns[name][start:stop]

            return Lazy(like.shape, like.dtype, rows, packets if packets_of(like) else None)

        return {name: reopening(name, like) for name, like in self.arrays(file).columns.items()}

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()
