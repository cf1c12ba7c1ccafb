"""The datasets behind a loader: opening them, waiting for them and following them."""

import copy
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from collector import _args
from collector._types import Flags, Integers, JsonObject, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import (
    CollectorError,
    CollectorWarning,
    NotFoundError,
    TimedOutError,
    UsageError,
)
from collector.index.additions.agreement import agree, check_rates
from collector.index.index import Index
from collector.index.listing import LISTING_SECONDS, ListingPace, Sources, find_sources
from collector.index.recoding import Recoded, Recoding
from collector.load.mixing import Share
from collector.read.resources import ReadResources
from collector.schema.columns import is_under
from collector.window.offer import Offer, WindowRules, make_offer
from collector.write.live import Watchable

_FOLLOW_TIMEOUT = 60.0
_POLL_SECONDS = 0.05


Data: TypeAlias = Dataset | Sources | Watchable | Share


class _Pinned(NamedTuple):
    """The only episodes to show, as they were, until the dataset's next refresh."""

    ids: list[str]
    rows: Integers
    finished: Flags
    refreshes: int


class LoaderDataset:
    """One dataset of a loader. `dataset` is None for as long as its folder is awaited."""

    def __init__(
        self,
        data: Dataset | Sources,
        rules: WindowRules,
        columns: Sequence[str] | None,
        storage_options: StorageOptions,
    ) -> None:
        self.rules, self._columns = rules, rules.layout.columns_to_open(columns)
        self.dataset = data if isinstance(data, Dataset) else None
        self.sources = (
            view_of(data).catalog.sources
            if isinstance(data, Dataset)
            else find_sources(data, storage_options)
        )
        self.where = ", ".join(map(str, self.sources))
        self._data, self._storage_options = data, storage_options
        #: The dataset's index at the last `look`, and what it offered.
        self._looked: tuple[Index, Offer] | None = None
        self._pinned: _Pinned | None = None
        #: What makes it agree with the other datasets of a mixture.
        self._recoded: Recoded | None = None
        if isinstance(data, Dataset):
            view_of(data).note_loader(self, rules.capacity)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_looked": None, "_pinned": None}

    def open(self, missing_ok: bool) -> None:
        if self.dataset is None:
            try:
                self.dataset = Dataset(
                    cast(Sources, self._data),
                    columns=self._columns,
                    storage_options=self._storage_options,
                )
            except NotFoundError:
                if not missing_ok:
                    raise

    def opened(self) -> Dataset:
        self.open(missing_ok=False)
        return cast(Dataset, self.dataset)

    def resources(self, of_loader: ReadResources) -> ReadResources:
        view = view_of(self.opened())
        return of_loader._replace(cache=view.catalog.cache, resident=view.resident)

    def refresh(self) -> int:
        if self.dataset is not None:
            return self.dataset.refresh()
        self.open(missing_ok=True)
        return 0 if self.dataset is None else len(self.dataset)

    def look(self) -> Offer | None:
        """What the dataset offers now, without listing the folder. It is made once an index."""
        if self.dataset is None:
            return None
        view, looked = view_of(self.dataset), self._looked
        if self._pinned is not None and self._pinned.refreshes != view.refreshes:
            looked = self._looked = self._pinned = None
        index = view.index if self._pinned else view.newest(self.rules.capacity)
        while looked is None or looked[0] is not index:
            resources = ReadResources(view.catalog.cache, resident=view.resident)
            try:
                offer = make_offer(self._visible(index), self.rules, resources, self.where)
            except CollectorError as error:
                if not view.recover(error, index):
                    raise
                index = view.index
            else:
                looked = self._looked = index, offer
        return looked[1]

    def recode(self, columns: Mapping[str, Recoding]) -> None:
        if columns:
            self._recoded, self._looked = Recoded(columns), None

    def recover(self, error: CollectorError, offer: Offer) -> bool:
        """Whether a read that failed is worth repeating after another `look`."""
        repeat = view_of(self.opened()).recover(error, offer.index)
        if repeat and self.shortage():  # All that it had seen is pruned; newer episodes may exist.
            self.refresh()
        return repeat

    def shortage(self) -> str | None:
        """Why there is no window to draw, if that is so."""
        offer, rules = self.look(), self.rules
        if offer is None:
            return f"{self.where} does not exist."
        if len(offer.windows):
            return None
        if not offer.longest:
            return f"{self.where} has no episodes."
        within = f" within capacity={rules.capacity}" if rules.capacity else ""
        advice = 'Lower length, or use pad=True or sampler="stream".'
        if rules.layout.offsets:
            advice = "Use nearer offsets" + ("." if rules.layout.pad else ', or pad="edge".')
        return (
            f"No episode of {self.where} is long enough for {rules.layout.describe()}; the "
            f"longest{within} has {offer.longest}. {advice}"
        )

    def state_dict(self) -> JsonObject | None:
        if self.look() is None or self.dataset is None:
            return None
        index = self._visible(view_of(self.dataset).index)
        rows, finished = index.rows.tolist(), index.table.finished.tolist()
        return {"ids": index.ids.tolist(), "rows": rows, "finished": finished}

    def pin(self, state: JsonObject | None) -> tuple[int, int]:
        """Show only the episodes of `state_dict`, as they were, until the next refresh.

        Returns how many of them are gone or shorter now, and how many others are held back.
        """
        self._pinned = self._looked = None
        if not state or not state["ids"]:
            return 0, 0
        ids, rows = list(state["ids"]), np.array(state["rows"], np.int64)
        if self._lacking(ids, rows):
            self.refresh()
        lacking = self._lacking(ids, rows)
        if self.dataset is None or lacking:
            return lacking, 0
        refreshes = view_of(self.dataset).refreshes
        self._pinned = _Pinned(ids, rows, np.array(state["finished"], bool), refreshes)
        self._looked = None
        return 0, len(self.dataset) - len(ids)

    def _lacking(self, ids: list[str], rows: Integers) -> int:
        if self.dataset is None:
            return len(ids)
        index = view_of(self.dataset).index
        return int((np.append(index.rows, 0)[index.find(ids)] < rows).sum())

    def _visible(self, index: Index) -> Index:
        """The episodes by age, not in the order in which refreshes found them."""
        if (pinned := self._pinned) is not None:
            found = index.find(pinned.ids)
            table = index.table.subset(found[found >= 0])
            rows = np.minimum(table.rows, pinned.rows[found >= 0])
            finished = table.finished & pinned.finished[found >= 0]
            index = replace(index, table=table._replace(rows=rows, finished=finished))
        if self._recoded is not None:
            recoded = [*index.additions.recoded, self._recoded]
            index = replace(index, additions=replace(index.additions, recoded=recoded))
        return index.sorted_by_age()


class LoaderDatasets:
    """Opens its datasets at once. Only a folder that may be waited for need not exist yet."""

    def __init__(
        self,
        shares: Sequence[Share],
        rules: Sequence[WindowRules],
        columns: Sequence[str] | None,
        follow: bool | float,
        timeout: float | None,
        storage_options: StorageOptions,
    ) -> None:
        members = [share.data for share in shares]
        self._spacing_is_stated = all(share.states_rows for share in shares)
        self.follows = follow is not False
        self._interval = None if isinstance(follow, bool) else _args.number("follow", follow)
        #: Whether some dataset shows a writer's rows, and so changes without a refresh.
        self.live = any(isinstance(m, Dataset) and view_of(m).live for m in members)
        if timeout is None:
            timeout = _FOLLOW_TIMEOUT if self.follows or self.live else 0
        self.timeout = _args.number("timeout", timeout)
        self.members = [
            LoaderDataset(data, own, columns, storage_options)
            for data, own in zip(members, rules, strict=True)
        ]
        for member in self.members:
            member.open(missing_ok=self.timeout > 0)
        self.concurrency = max(s.folder.concurrency for m in self.members for s in m.sources)
        self.closed, self._agreed = False, len(members) < 2
        self._names = rules[0].layout.columns_to_open(columns)
        self._due = -math.inf
        self._reported = 0
        self._pace = ListingPace()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_due": -math.inf}

    def refresh(self) -> int:
        with self._pace.listing():
            new = sum(member.refresh() for member in self.members)
        self._due = self._pace.due if self._interval is None else time.monotonic() + self._interval
        return new

    def with_rules(self, rules: WindowRules) -> "LoaderDatasets":
        """Return an open copy over the same datasets."""
        copied = copy.copy(self)
        copied.members, copied.closed = [copy.copy(member) for member in self.members], False
        for member in copied.members:
            member.rules = rules._replace(layout=member.rules.layout)
        return copied

    def new_ids(self, states: Sequence[Any]) -> dict[str, str]:
        """By former id, the id that each episode of a saved state has now."""
        found: dict[str, str] = {}
        for member, state in zip(self.members, states, strict=True):
            if state and member.dataset and (index := view_of(member.dataset).index).lazy:
                places = zip(state["ids"], index.find(state["ids"]).tolist(), strict=True)
                found |= {old: index.ids[at] for old, at in places if at >= 0}
        return {old: new for old, new in found.items() if old != new}

    def pin(self, states: Sequence[Any]) -> list[str]:
        """Show the episodes of a saved state until the next refresh; return what to warn of."""
        messages = []
        for member, state in zip(self.members, states, strict=True):
            gone, newer = member.pin(state)
            if gone:
                messages.append(
                    f"{member.where} no longer has {gone} of the state's {len(state['ids'])} "
                    f"episodes, so the batches will differ from those that would have come."
                )
            if newer and not (self.follows or self.live):
                messages.append(
                    f"{member.where} has {newer} episodes that are newer than the state. They are "
                    f"left out until refresh(), so that the batches go on exactly."
                )
        interval = LISTING_SECONDS if self._interval is None else self._interval
        self._due = time.monotonic() + interval
        return messages

    def shows(self, offers: Sequence[Offer]) -> bool:
        """Whether `offers` are up to date, after a refresh if one is due."""
        if self.follows and time.monotonic() >= self._due:
            self.refresh()
        return all(m.look() is offer for m, offer in zip(self.members, offers, strict=True))

    def ready(self) -> bool:
        return self._shortage() is None

    def offers(self) -> list[Offer]:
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
        if not self._agreed:
            self._agree()
        offers = [offer for member in self.members if (offer := member.look())]
        self._report(offers)
        return offers

    def _agree(self) -> None:
        """Check the rates of a mixture, and give it one order of elements and of tasks."""
        views = [view_of(member.opened()) for member in self.members]
        steps = [member.rules.layout.step for member in self.members]
        rates = [
            (
                view.where,
                {r and r * min(steps) / step for _, noted in view.catalog.rates() for r in noted},
            )
            for view, step in zip(views, steps, strict=True)
            if not (view.catalog.options.mixed_fps or self._spacing_is_stated)
        ]
        advice = "Give each a Share that states its frame_skip or offsets. To mix them as they are,"
        check_rates(rates, f"{advice} open each with Dataset(mixed_fps=True).")

        def read(name: str) -> bool:
            return self._names is None or any(is_under(name, group) for group in self._names)

        members = [(v.where, v.card(), [*filter(read, v.index.columns)]) for v in views]
        for member, columns in zip(self.members, agree(members).recodings, strict=True):
            member.recode(columns)
        self._agreed = True

    def _shortage(self) -> str | None:
        return next(filter(None, (member.shortage() for member in self.members)), None)

    def _report(self, offers: Sequence[Offer]) -> None:
        """Warn of short episodes at once, and again whenever their number has doubled."""
        growing = self.follows or self.live
        short = sum(
            int(o.skipped.table.finished.sum()) if growing else len(o.skipped) for o in offers
        )
        if short and short >= 2 * self._reported:
            self._reported = short
            where = ", ".join(
                m.where for m, o in zip(self.members, offers, strict=True) if len(o.skipped)
            )
            total = sum(len(offer.windows) + len(offer.skipped) for offer in offers)
            layout = self.members[0].rules.layout
            pad = '"edge"' if layout.offsets else "True"
            warnings.warn(
                f"Skipping {short} of {total} episodes in {where}: shorter than {layout.describe()}"
                f". `skipped` lists them{'' if layout.pad else f'; pad={pad} keeps them'}.",
                CollectorWarning,
                stacklevel=4,
            )
