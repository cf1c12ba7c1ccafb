"""RLDS, from any iterable of episodes. TensorFlow is never imported."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from collector._args import counted
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import BLOCK_BYTES, LazyColumn, join, length
from collector.formats.containers.spool import Spool
from collector.schema.records import CUT_SHORT, TERMINATED, TRUNCATED, UNKNOWN, Ending
from collector.sources.align import SHIFTS, Steps, align, fills_last_row, last_step_note
from collector.sources.source import Episode, Episodes, Options, Source, metadata_of, without_steps

_STATED = {2: "from-final", 3: "into", 4: "mixed"}  # RLDS calls them SAR, ARS and RSA
_KEPT = (
    "An episode's last step is kept where its action or reward is not zero, although RLDS gives "
    "them no meaning. If they are filler, pass --alignment from-final."
)
_DROPPED_THEN = (
    "That release dropped each last step unless it was given --alignment from. To go on as it did, "
    "pass that or else --alignment from-final."
)


class RldsSource(Source):
    """What sources of RLDS share: making an episode of the columns of its steps."""

    uses: tuple[str, ...] = ("alignment",)

    def __init__(self, name: object, options: Options) -> None:
        super().__init__(name, "rlds", SHIFTS[options.alignment or "from-final"])
        self._alignment = options.alignment
        self.may_lack_observations = options.alignment is None

    def _episode(
        self, position: int, label: str, arrays: NamedArrays, fields: dict[str, Any]
    ) -> Episode:
        notes = arrays.notes()
        if not arrays.names():
            return Episode(without_steps(), position, label)
        ending = _ending(arrays, label)
        stated = arrays.columns.pop("alignment", None)
        number = 2 if stated is None else int(stated[0:1].item())
        if self._alignment is None and number not in _STATED:
            raise ConversionError(f"{label} has the unknown alignment {number}. Pass alignment=.")
        alignment = self._alignment or _STATED[number]
        self.shift = SHIFTS[alignment]
        steps = Steps(
            arrays.pop_observations("observation", label),
            arrays.pop_actions("action", label, needed=False),
            arrays.columns.pop("reward", None),
        )
        for name, column in arrays.columns.items():
            goes_with = steps.actions if name.startswith("action") else steps.infos
            (steps.outcomes if name == "discount" else goes_with)[f"info/{name}"] = column

        def chosen(steps: Steps) -> str:
            """Robot datasets mostly have a real last step, often with the only reward."""
            if self._alignment is None and alignment == "from-final" and fills_last_row(steps):
                notes.append(_KEPT)
                return "from"
            notes.extend(last_step_note(steps, alignment))
            return alignment

        metadata = metadata_of(fields, notes)
        columns = align(steps, chosen, label, notes)
        episode = Episode(columns, position, label, ending, notes, metadata)
        episode.read_anew = _DROPPED_THEN * (_KEPT in notes)
        return episode


class RLDS(RldsSource):
    """An episode is a mapping with `steps`: an iterable of step dicts, or a dict of arrays."""

    def __init__(self, episodes: Iterable[Any], options: Options) -> None:
        super().__init__("the RLDS episodes", options)
        self._episodes = episodes

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        invalid = 0
        for position, episode in enumerate(self._episodes):
            label = f"RLDS episode {position}"
            if not isinstance(episode, Mapping) or "steps" not in episode:
                found = list(episode) if isinstance(episode, Mapping) else type(episode).__name__
                raise ConversionError(
                    f"{label} should be a mapping with 'steps', but is {found}. To store episodes "
                    "that are dicts of arrays, use collector.Writer."
                )
            fields = dict(_leaves({k: v for k, v in episode.items() if k != "steps"}, ""))
            if np.any(fields.pop("invalid", False)):
                invalid += 1
                continue
            with closing(Spool()) as spool:
                yield self._episode(
                    position, label, _gather(episode["steps"], spool, label), fields
                )
        if invalid:
            self.notes.append(f"Not carried: {counted(invalid, 'episode')} flagged invalid.")


def _ending(arrays: NamedArrays, label: str) -> Ending:
    last = {}
    for name in ("is_first", "is_last", "is_terminal"):
        if (column := arrays.columns.pop(name, None)) is not None:
            flags = column[0 : length(column)].ravel() != 0
            if name != "is_terminal" and (flags[1:] if name == "is_first" else flags[:-1]).any():
                raise ConversionError(
                    f"{label}: {name!r} is set inside it. Give each episode its own 'steps'."
                )
            last[name] = bool(flags[-1])
    if last.get("is_terminal"):
        return TERMINATED
    if last.get("is_last") is False:
        return CUT_SHORT
    return TRUNCATED if len(last.keys() & {"is_last", "is_terminal"}) == 2 else UNKNOWN


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}/{key}" if name else str(key))
    else:
        yield name, value.numpy() if hasattr(value, "numpy") else value


def _as_array(value: Any) -> Array | None:
    """A copy, as numbers or as objects that are all str; None if it is neither."""
    try:
        is_texts = isinstance(value, list) and value and isinstance(value[0], bytes | str)
        array = np.array(value, object if is_texts else None)
        if array.dtype.kind in "USO" and all(isinstance(v, bytes | str) for v in array.flat):
            text = [v.decode() if isinstance(v, bytes) else str(v) for v in array.flat]
            return np.array(text, object).reshape(array.shape)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _gather(steps: Any, spool: Spool, label: str) -> NamedArrays:
    """Turn steps into columns, through the spool so that an episode may have any length."""
    arrays = NamedArrays()
    if isinstance(steps, Mapping):
        for name, value in _leaves(steps, ""):
            if (array := _as_array(value)) is None or not array.ndim:
                arrays.unreadable.append(name)
            elif len(array):
                arrays.columns[name] = spool.keep(array) if array.dtype == object else array
        return arrays
    kept: dict[str, list[LazyColumn]] = {}
    waiting: dict[str, list[Array]] = {}
    shapes: dict[str, tuple[int, ...] | None] = {}
    previous: dict[str, Array | None] = {}
    size = 0
    for row, step in enumerate(itertools.chain(steps, [None])):
        if step is None or size > BLOCK_BYTES:
            for name, values in waiting.items():
                kept.setdefault(name, []).append(spool.keep(np.stack(values)))
            waiting, size = {}, 0
        if step is None:
            break
        leaves = {name: _as_array(value) for name, value in _leaves(step, "")}
        if leaves.get("is_last"):  # These mean nothing there, so they may be None or left out.
            for name, array in previous.items():
                is_filler = name.partition("/")[0] in ("action", "reward", "discount")
                if is_filler and array is not None and leaves.get(name) is None:
                    leaves[name] = np.full_like(array, "" if array.dtype == object else 0)
        previous = leaves
        found = {name: None if array is None else array.shape for name, array in leaves.items()}
        shapes = shapes or found
        if found != shapes:
            name = next(n for n in (*shapes, *found) if shapes.get(n, -1) != found.get(n, -1))
            raise ConversionError(
                f"{label}, step {row}: {name!r} has shape {found.get(name)}, but had "
                f"{shapes.get(name)} in step 0. Every step must have the same fields and shapes."
            )
        for name, array in leaves.items():
            if array is not None:
                waiting.setdefault(name, []).append(array)
                size += 128 + (sum(map(len, array.flat)) if array.dtype == object else array.nbytes)
    arrays.unreadable = [name for name, shape in shapes.items() if shape is None]
    arrays.columns = {name: join(*pieces) for name, pieces in kept.items()}
    return arrays
