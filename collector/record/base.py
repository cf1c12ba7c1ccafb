"""What all recorders share: a deep copy records nothing, and a loader can watch them."""

import copy
from typing import Any, ClassVar, TypeVar

from collector._cores import usable_cores
from collector.errors import UsageError
from collector.formats.frames.codec import Codecs
from collector.write.live import Watchable

Target = TypeVar("Target")
Self = TypeVar("Self", bound="Recorder")


class Recorder(Watchable):
    """A planner plays deep copies of its environment, and those episodes never happened."""

    #: The attributes that hold what is being recorded. In a deep copy they are None.
    _RECORDING: ClassVar[tuple[str, ...]] = ()
    _records = True

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        dropped = dict.fromkeys((*self._RECORDING, "_live"))
        kept = {name: value for name, value in vars(self).items() if name not in dropped}
        vars(twin).update(copy.deepcopy(kept, memo), **dropped, _records=False)
        return twin


def recording_threads(codecs: Codecs) -> int:
    """Video takes long to encode, so it gets every core but the environment's."""
    return min(8, max(1, usable_cores() - 1)) if codecs else 1


def storing(target: Target | None) -> Target:
    if target is None:
        raise UsageError("A loader needs a recorder that stores its episodes. Give it a path.")
    return target
