"""All the tracks of one recorder, and the columns that they make."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from collector.errors import CollectorWarning, SchemaError
from collector.record.tracks import Track
from collector.schema.columns import DTYPES, RESERVED, Column, check_columns
from collector.write.publisher import Publisher


def is_absent(info: Any) -> bool:
    return info is None or (type(info) in (list, tuple) and not info)


class TrackPlan(NamedTuple):
    """The columns that every row has, and the options that name others."""

    observation: Sequence[Column]
    action: Sequence[Column]
    dtypes: Mapping[str, np.dtype]
    info_keys: Collection[str] = ()
    #: The keys of `max_lengths` that name no Sequence or Graph.
    unused_lengths: Collection[str] = ()


class TrackSet:
    """The tracks of a layout, and those that infos and annotations add as they first occur."""

    def __init__(
        self, plan: TrackPlan, publisher: Publisher | None, kind: type[Track] = Track
    ) -> None:
        self._publisher, self._kind, self._dtypes = publisher, kind, plan.dtypes
        chosen = plan.dtypes
        self.observation = [
            kind(c.name, chosen.get(c.name), c.shape, rounding=c.name in chosen)
            for c in plan.observation
        ]
        self.action = [
            kind(c.name, chosen.get(c.name, c.dtype), c.shape, rounding=True) for c in plan.action
        ]
        self.reward = kind("reward", chosen.get("reward", DTYPES["float32"]), rounding=True)
        self.all = [*self.observation, *self.action, self.reward]
        self._optional: dict[str, Track] = {}
        #: For each annotation, whether it belongs to the action.
        self.of_action: dict[str, bool] = {}
        #: The `info_keys` that no info has held yet.
        self.unseen = set(plan.info_keys)
        #: The names in `dtypes` that no track has yet.
        self.unused = chosen.keys() - {track.name for track in self.all}
        self.unused_lengths = set(plan.unused_lengths)
        self.unused_codecs = set(publisher.options.codecs if publisher else ())
        self.unused_codecs -= {track.name for track in self.all}
        self._uneven: set[str] = set()
        #: For optional columns, the fields of their meaning that say which rows are made up.
        self._made_up: dict[str, dict[str, bool]] = {}
        #: The columns as the publisher admitted them; None whenever a track may have changed.
        self.columns: tuple[Column, ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"columns": None}

    def encode_annotations(
        self, values: Iterable[tuple[str, Any]], of_action: bool
    ) -> dict[Track, Any]:
        encoded = {}
        for name, value in values:
            if value is None:
                continue
            if name not in self.of_action and name.partition("/")[0].lower() in RESERVED:
                raise SchemaError(f"The annotation name {name!r} is reserved. Choose another.")
            if self.of_action.get(name, of_action) != of_action:
                raise SchemaError(
                    f"{name!r} annotates both observations and actions. Use two names."
                )
            track, item = self.encode_optional(name, value, True)
            encoded[track] = item
            self.of_action[name] = of_action
            if of_action:
                self.lacks(name, "step")
        return encoded

    def lacks(self, name: str, field: Literal["step", "lacks_last"]) -> None:
        """Note that a column holds filler in row 0, or in an episode's last row."""
        if field not in self._made_up.get(name, ()):
            self._made_up.setdefault(name, {})[field] = True
            self.columns = None

    def _meant(self, column: Column) -> Column:
        made_up = self._made_up.get(column.name)
        return replace(column, meaning=column.meaning._replace(**made_up)) if made_up else column  # type: ignore[arg-type]

    def encode_info(self, name: str, value: Any, stepping: bool) -> tuple[Track, Any] | None:
        """None if the value counts as absent, or if it is left out because it does not fit."""
        if is_absent(value):
            return None
        try:
            if stepping and name not in self._optional:  # `reset` did not give it.
                self.lacks(name, "step")
            return self.encode_optional(name, value, stepping)
        except SchemaError as error:
            if name in self._dtypes:
                raise
            if name not in self._uneven:
                self._uneven.add(name)
                message = f"Leaving out the values of {name!r} that do not fit its column. {error}"
                warnings.warn(message, CollectorWarning, stacklevel=6)
            return None

    def encode_optional(self, name: str, value: Any, stepping: bool) -> tuple[Track, Any]:
        track = self._optional.get(name)
        if track is not None and track.settled:
            column = track.column
            try:
                return track, track.encode(value)
            finally:
                if track.column is not column:
                    self.columns = None
        self.columns = None
        if track is not None:
            return track, track.encode(value, stepping=stepping)
        chosen = self._dtypes.get(name)
        track = self._kind(name, chosen, optional=True, rounding=chosen is not None)
        encoded = track.encode(value, stepping=stepping)
        check_columns([t.column or Column(t.name, DTYPES["bool"], ()) for t in (*self.all, track)])
        if stepping and self._publisher and self.reward.column is not None:
            self._publisher.admit([t.column for t in (*self.all, track) if t.column])
        self.unused.discard(name)
        self.unused_codecs.discard(name)
        self._optional[name] = track
        self.all.append(track)
        return track, encoded

    def admit(self) -> tuple[Column, ...]:
        """Fix the columns. From here on, a value must fit the dtype that its track has."""
        for track in self.all:
            track.settle()
        columns = tuple(self._meant(track.column) for track in self.all if track.column)
        self.columns = self._publisher.admit(columns) if self._publisher else columns
        return self.columns

    @property
    def row_bytes(self) -> int:
        return max(1, sum(track.row_bytes for track in self.all))

    def warn_of_unseen_keys(self) -> None:
        if self.reward.column is None:
            return
        unseen = {"info_keys": (self.unseen, "info"), "dtypes": (self.unused, "episode")}
        unseen["codecs"] = self.unused_codecs, "episode"
        unseen["max_lengths"] = self.unused_lengths, "Sequence or Graph space"
        for option, (names, holder) in unseen.items():
            if names:
                listed = ", ".join(map(repr, sorted(names)))
                names.clear()
                message = f"{option} names {listed}, which no {holder} held."
                warnings.warn(message, CollectorWarning, stacklevel=3)
