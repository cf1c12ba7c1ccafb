"""One npz file an episode, in the canonical rows: PlaNet, DreamerV2 and dreamerv3-torch."""

import hashlib
import re
from datetime import timedelta
from typing import cast

import numpy as np
from gymnasium import spaces

from collector._args import whole_number
from collector._types import Array
from collector.errors import ConversionError, UsageError
from collector.exchange.export.base import last_only
from collector.exchange.export.npz import NpzExporter, created
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, length
from collector.schema.records import EPOCH
from collector.sources.source import Episode

_HEX = re.compile(r"[0-9a-f]{32}")


class PlanetExporter(NpzExporter):
    shift = "none"

    def _plan(self, first: Episode) -> None:
        self._lose_environment()
        self._lose_card()
        self._remark_on_extras()
        self._remarks.append(
            "Creation times are kept only in file names, to the second, and are moved forward "
            "where the names would not sort in the episodes' order."
        )
        image = self._columns.get("image")
        if image is None or image.dtype != np.uint8 or len(image.shape) != 3:
            self._remarks.append(
                "There is no uint8 column named image, which PlaNet and Dreamer read pixels from."
            )

    def _review(self, episode: Episode) -> None:
        self._review_end(episode)
        self._review_final_observation(episode)
        self._lose_record(episode, "seed", "group", "metadata")
        if not _HEX.fullmatch(episode.id):
            self._count("Ids that are not 32 hexadecimal digits are replaced by their hash")

    def _review_end(self, episode: Episode) -> None:
        if episode.ending != (None, None):
            self._count("Not carried: whether the episode terminated or was truncated")

    def _write(self, episode: Episode, columns: Columns) -> None:
        key = episode.id
        if not _HEX.fullmatch(key):
            key = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
        second = (created(episode) - EPOCH) // timedelta(seconds=1)
        last_second, last_key = self._state.get("last", (-1, ""))
        second = max(second, last_second + (key <= last_key))
        self._state["last"] = second, key
        self._state["files"] += 1
        stem = f"{EPOCH + timedelta(seconds=second):%Y%m%dT%H%M%S}-{key}"
        name, columns = self._file(stem, episode, columns)
        if name not in self._present:
            self._publish(name, columns)

    def _file(self, stem: str, episode: Episode, columns: Columns) -> tuple[str, Columns]:
        return f"{stem}.npz", columns


class DreamerExporter(PlanetExporter):
    takes = ("one_hot",)

    def _check_options(self) -> None:
        if not isinstance(choice := self._options.get("one_hot", False), bool):
            whole_number("one_hot", choice)

    def _plan(self, first: Episode) -> None:
        super()._plan(first)
        if "discount" not in self._columns:
            self._remarks.append("Added: discount, which is 0 where is_terminal and else 1.")
        self._choices = self._one_hot_choices()

    def _one_hot_choices(self) -> range:
        """The actions that a one-hot vector's entries stand for; none to leave actions alone."""
        choice, space = self._options.get("one_hot"), self._layout.action_space
        action = self._columns.get("action")
        if choice is False:
            return range(0)
        if action is None or action.dtype.kind not in "iu" or action.shape:
            if choice is not None:
                raise UsageError("one_hot needs one integer action a step. Leave the option out.")
            return range(0)
        discrete = isinstance(space, spaces.Discrete)
        start, size = (int(space.start), int(space.n)) if discrete else (0, 0)  # type: ignore[union-attr]
        size = size if choice is None or choice is True else int(choice)
        advice = "Give the number of actions with --one-hot N (one_hot=)."
        if size:
            self._remarks.append(
                f"Actions {start} to {start + size - 1} are stored as one-hot float32 vectors, as "
                f"Dreamer expects. --no-one-hot (one_hot=False) keeps the integers."
            )
        elif choice:
            raise UsageError(f"The source has no Discrete action space. {advice}")
        else:
            self._remarks.append(f"Actions stay integers, but Dreamer expects one-hot. {advice}")
        return range(start, start + size)

    def _review_end(self, episode: Episode) -> None:
        self._review_ending(episode, unknown="truncations", cut="truncations", both="terminations")

    def _file(self, stem: str, episode: Episode, columns: Columns) -> tuple[str, Columns]:
        rows, terminated = episode.steps + 1, episode.ending[0]
        columns = {**columns, "is_first": np.arange(rows) == 0, "is_last": last_only(rows, True)}
        columns["is_terminal"] = last_only(rows, terminated)
        columns.setdefault("discount", 1 - last_only(rows, terminated, np.float32))
        if self._choices:
            columns["action"] = _one_hot(columns["action"], self._choices, episode.label)
        # Both programs count their progress as the sum of these numbers, less one each.
        return f"{stem}-{rows}.npz", columns


def _one_hot(actions: LazyColumn, choices: range, label: str) -> LazyColumn:
    def read(start: int, stop: int) -> Array:
        values = actions[start:stop]
        hot = values[:, None] == np.array(choices)
        known = hot.any(1)
        if start == 0:
            hot[0], known[0] = False, True
        if not known.all():
            raise ConversionError(
                f"{label}: action {values[~known][0]} is not between {choices[0]} and "
                f"{choices[-1]}. Give the right number of actions as one_hot, or one_hot=False."
            )
        return cast(Array, hot.astype(np.float32))

    return Lazy((length(actions), len(choices)), np.float32, read)
