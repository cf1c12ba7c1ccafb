"""The datasets behind a loader: opening them, waiting for them and following them."""

import copy
import math
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from collector import _args
from collector._types import StorageOptions
from collector.dataset.dataset import Dataset
from collector.errors import CollectorWarning, TimedOutError, UsageError
from collector.load.source import Rules, Source, View

_FOLLOW_SECONDS = 1.0
_FOLLOW_TIMEOUT = 60.0
#: Unless told how often to look, listing takes at most one part in this many of the time.
_LISTING_SHARE = 50
_POLL_SECONDS = 0.05


def mixture(data: Any, weights: Any) -> tuple[list[Any], tuple[float, ...]]:
    """Return the datasets to draw from, and their weights."""
    several = isinstance(data, Iterable) and not isinstance(data, str | bytes | dict | Dataset)
    members = list(data) if several else [data]
    if weights is None:
        if len(members) > 1 and any(isinstance(member, Dataset) for member in members):
            raise UsageError(
                "To mix several datasets, give weights=, one for each. To treat several folders "
                "as one dataset, pass a list of their paths."
            )
        if isinstance(data, dict):
            raise UsageError("To mix datasets, pass a list of them and weights=, not a dict.")
        return members if len(members) == 1 else [members], (1.0,)
    weights = _args.shares("weights", weights)
    if len(weights) != len(members):
        raise UsageError(
            f"weights must have one number for each of the {len(members)} datasets, got "
            f"{len(weights)}."
        )
    return members, weights


class Feed:
    """Opens its datasets at once. Only a folder that may be waited for need not exist yet."""

    def __init__(
        self,
        members: Sequence[Any],
        rules: Rules,
        columns: Sequence[str] | None,
        follow: bool | float,
        timeout: float | None,
        storage_options: StorageOptions,
    ) -> None:
        self.follows = follow is not False
        self._interval = None if isinstance(follow, bool) else _args.number("follow", follow)
        if timeout is None:
            timeout = _FOLLOW_TIMEOUT if self.follows else 0
        self.timeout = _args.number("timeout", timeout)
        self.sources = [Source(member, rules, columns, storage_options) for member in members]
        for source in self.sources:
            source.open(missing_ok=self.timeout > 0)
        self.concurrency = max(p.folder.concurrency for s in self.sources for p in s.places)
        self.closed = False
        self._due = -math.inf
        self._reported = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_due": -math.inf}

    def refresh(self) -> int:
        began = time.monotonic()
        new = sum(source.refresh() for source in self.sources)
        now = time.monotonic()
        automatic = max(_FOLLOW_SECONDS, (now - began) * _LISTING_SHARE)
        self._due = now + (automatic if self._interval is None else self._interval)
        return new

    def with_rules(self, rules: Rules) -> "Feed":
        """Return an open feed of the same datasets."""
        feed = copy.copy(self)
        feed.sources, feed.closed = [copy.copy(source) for source in self.sources], False
        for source in feed.sources:
            source.rules = rules
        return feed

    def pin(self, states: Sequence[Any]) -> list[str]:
        """Show the episodes of a saved state until the next refresh; return what to warn of."""
        messages = []
        for source, state in zip(self.sources, states, strict=True):
            gone, newer = source.pin(state)
            if gone:
                messages.append(
                    f"{source.where} no longer has {gone} of the state's {len(state['ids'])} "
                    f"episodes, so the batches will differ from those that would have come."
                )
            if newer and not self.follows:
                messages.append(
                    f"{source.where} has {newer} episodes that are newer than the state. They are "
                    f"left out until refresh(), so that the batches go on exactly."
                )
        interval = _FOLLOW_SECONDS if self._interval is None else self._interval
        self._due = time.monotonic() + interval
        return messages

    def shows(self, views: Sequence[View]) -> bool:
        """Whether `views` are up to date, after a refresh if one is due."""
        if self.follows and time.monotonic() >= self._due:
            self.refresh()
        for source, view in zip(self.sources, views, strict=False):
            if source.view is not view or source.outdated():
                return False
        return True

    def ready(self) -> bool:
        return self._shortage() is None

    def views(self) -> list[View]:
        """Return what each dataset offers, waiting up to `timeout` until each offers something."""
        began, pause = time.monotonic(), 0.0
        if self.follows and began >= self._due:
            self.refresh()
        while shortage := self._shortage():
            if not self.timeout:
                raise UsageError(
                    f"{shortage} To wait for episodes that are yet to be written, pass timeout=."
                )
            left = began + self.timeout - time.monotonic()
            if left < 0 and pause:
                raise TimedOutError(
                    f"Gave up after timeout={self.timeout:g} seconds: {shortage} Check that the "
                    f"writer runs and flushes, or raise timeout."
                )
            time.sleep(max(0, min(pause, left)))
            if self.closed:
                raise UsageError("The loader was closed while it waited for episodes.")
            pause = min(max(pause * 1.2, _POLL_SECONDS), 1.0 if self.concurrency > 1 else 0.2)
            self.refresh()
        views = [source.view for source in self.sources if source.view]
        self._report(views)
        return views

    def _shortage(self) -> str | None:
        return next(filter(None, (source.shortage() for source in self.sources)), None)

    def _report(self, views: Sequence[View]) -> None:
        """Warn of short episodes at once, and again whenever their number has doubled."""
        short = sum(v.skipped_finished if self.follows else len(v.skipped) for v in views)
        if short and short >= 2 * self._reported:
            self._reported = short
            where = ", ".join(
                s.where for s, v in zip(self.sources, views, strict=True) if v.skipped
            )
            total = sum(len(view.windows) + len(view.skipped) for view in views)
            warnings.warn(
                f"Skipping {short} of {total} episodes in {where}: shorter than length="
                f"{views[0].windows.length} rows. `skipped` lists them; pad=True keeps them.",
                CollectorWarning,
                stacklevel=4,
            )
