"""Datasets that are made of other datasets: joined, with other columns, or clipped."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from collector import _fork
from collector._types import Array
from collector.dataset.index_view import IndexView
from collector.dataset.ranges import ClipBy, clipped, returns_of
from collector.errors import CorruptShardError, NotFoundError, UsageError
from collector.index import combining
from collector.index.additions import card
from collector.index.additions.agreement import agree, check_rates
from collector.index.additions.homes import Home, Homes
from collector.index.catalog import Catalog, CatalogOptions, unknown_column
from collector.index.clips import Cuts, cut, cuts_of
from collector.index.column_changes import ChangedShards, renamed
from collector.index.index import Index, empty_index
from collector.schema.columns import HAS_OBSERVATION, merge_columns, with_flag
from collector.schema.environment import Environment
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder


class Cutter(Protocol):
    """Chooses ranges of an index's episodes. It pickles with cloudpickle."""

    def cuts(self, index: Index, where: str, is_first_look: bool) -> Cuts: ...


class Clip(NamedTuple):
    by: ClipBy

    def cuts(self, index: Index, where: str, is_first_look: bool) -> Cuts:
        return clipped(index, self.by, where, is_first_look=is_first_look)


class _JoinedHomes(Homes):
    def __init__(self, roots: Sequence[Catalog]) -> None:
        self._roots = roots
        sidecars = {root.homes.sidecar and root.homes.sidecar.folder.identity for root in roots}
        self.sidecar = roots[0].homes.sidecar if len(sidecars) == 1 else None
        self.foreign = {n: {} for n, root in enumerate(roots) if root.homes.foreign}

    def all(self) -> list[Home]:
        homes = {h.folder.identity: h for root in self._roots for h in root.homes.all()}
        return list(homes.values())

    def missing_sidecar(self) -> str | None:
        return next(filter(None, (root.homes.missing_sidecar() for root in self._roots)), None)


class DerivedCatalog(Catalog):
    """The episodes of its `members`, joined under `options`, and then cut by `cutter`.

    It has copies of their views, so they refresh with it and not by themselves. Of the options it
    heeds `only`, `changes`, `mixed_fps` and `cache_bytes`.
    """

    def __init__(
        self, members: Sequence[IndexView], options: CatalogOptions, cutter: Cutter | None = None
    ) -> None:
        self.members, self.cutter = [member.copy() for member in members], cutter
        first = members[0].catalog
        is_mixed = options.mixed_fps or (len(members) == 1 and first.options.mixed_fps)
        skip = options.skip or all(member.catalog.options.skip for member in members)
        self.options = options._replace(mixed_fps=is_mixed, skip=skip)
        roots = self.roots()
        named = {(s.folder.identity, s.name): s for root in roots for s in root.sources}
        self.sources, self.where = list(named.values()), ", ".join(map(str, named.values()))
        self.homes = roots[0].homes if len(roots) == 1 else _JoinedHomes(roots)
        #: Whether its shards are those of one member, whose cache it then shares.
        self.shares_cache = len(members) == 1 and not options.changes and options.cache_bytes < 0
        size = options.cache_bytes if options.cache_bytes >= 0 else first.cache.limit
        self.cache = first.cache if self.shares_cache else BlockCache(size)
        self._changed = options.changes and ChangedShards(options.changes)
        self._index, self._next_number = empty_index(), 0
        self._made_from: Sequence[Index] = ()
        if len(members) > 1 and not is_mixed:
            check_rates(self.rates(), "To mix them anyway, open them with Dataset(mixed_fps=True).")
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()

    def roots(self) -> list[Catalog]:
        return list(dict.fromkeys(root for m in self.members for root in m.catalog.roots()))

    @property
    def amendments(self) -> int:  # type: ignore[override]
        return sum([member.catalog.amendments for member in self.members])

    @property
    def skipped(self) -> dict[str, str]:  # type: ignore[override]
        return {key: why for root in self.roots() for key, why in root.skipped.items()}

    @property
    def index(self) -> Index:
        with self.lock:
            indexes = [member.index for member in self.members]
            if indexes != self._made_from:
                made = self._joined(indexes) if self.cutter is None else indexes[0]
                if self.cutter is not None:
                    made = cut(
                        self.cutter.cuts(made, self.where, not self._made_from), self._returns
                    )
                self._index, self._next_number = combining.renumbered(
                    self._without_repeats(made), self._index, self._next_number
                )
                self._made_from = indexes
            return self._index

    def _returns(self, cuts: Cuts) -> Array:
        """They are read when first asked for, by when housekeeping may have replaced a shard."""
        try:
            return returns_of(cuts)
        except NotFoundError:
            self.refresh()
            source = cuts_of(self.index).source
            position = source.find(cuts.source.subset(cuts.position).handles())
            if (position < 0).any():
                raise
            return returns_of(cuts._replace(source=source, position=position))

    def _without_repeats(self, index: Index) -> Index:
        if len(self.members) == 1 and not isinstance(self.cutter, Clip):
            return index
        return combining.without_repeats(index, by_id=len(self.roots()) > 1)

    def _joined(self, indexes: Sequence[Index]) -> Index:
        listed, changes, only = list(map(cuts_of, indexes)), self.options.changes, self.options.only
        sources = [
            replace(c.source, columns=i.columns) for c, i in zip(listed, indexes, strict=True)
        ]
        cards = [index.additions.card for index in indexes]
        if changes and self._changed:
            if any(source.stored.in_memory for source in sources):
                raise UsageError(
                    "The columns of a writer's rows cannot be changed. Flush, and open its folder."
                )
            if names := [name for source in sources for name in source.columns]:
                changes.check(self.where, list(dict.fromkeys(names)))
            self._changed.forget_unused()
            sources = [combining.with_changes(source, self._changed) for source in sources]
            cards = [
                card.with_names(each, lambda name: renamed(name, changes.rename), changes.widen)
                for each in cards
            ]
        places = [member.where for member in self.members]
        typed = [(p, s.columns.values()) for p, s in zip(places, sources, strict=True) if s.columns]
        columns = merge_columns(typed, None if only is None else (*only, HAS_OBSERVATION))
        for name in only or () if typed else ():
            if name not in columns:
                raise unknown_column(self.where, name, sources[0].columns)
        if only is not None and typed:
            columns = {name: columns[name] for name in with_flag(only, columns)}
        shown = ([name for name in source.columns if name in columns] for source in sources)
        agreed = agree(list(zip(places, cards, shown, strict=True)))
        joined = combining.concatenated(sources, columns, agreed.recodings)
        joined = replace(joined, additions=replace(joined.additions, card=agreed.card))
        if not self.shares_cache:
            self.cache.demand = joined.stored.rows * sum(c.row_bytes for c in columns.values())
        if all(index.additions.clipped is None for index in indexes):
            return joined
        firsts = np.cumsum([0, *map(len, sources)])
        moved = [
            c._replace(position=c.position + at) for c, at in zip(listed, firsts, strict=False)
        ]
        arrays = map(np.concatenate, zip(*(cuts[1:6] for cuts in moved), strict=True))
        tags = tuple(dict.fromkeys(tag for cuts in listed for tag in cuts.tags))
        return cut(Cuts._make([joined, *arrays, tags]), self._returns)

    def refresh(self, names: Sequence[Sequence[str]] | None = None) -> None:
        with self.lock:
            for member in self.members:
                member.refresh()

    def read_additions(self, home: Home) -> None:
        for root in self.roots():
            for its_home in root.homes.all():
                if its_home.folder.identity == home.folder.identity:
                    root.read_additions(its_home)

    def discard(self, error: CorruptShardError) -> bool:
        with self.lock:
            return True in [member.recover(error, member.index) for member in self.members]

    def rates(self) -> list[tuple[str, set[float | None]]]:
        return [rate for root in self.roots() for rate in root.rates()]

    def environment(self, stored: Environment | None) -> Environment | None:
        having = (m for m in self.members if stored in dict.fromkeys(m.index.field("environment")))
        member = self.members[0] if len(self.members) == 1 else next(having, self.members[0])
        return super().environment(member.environment(stored))


def derived(
    members: Sequence[IndexView], options: CatalogOptions, cutter: Cutter | None = None
) -> IndexView:
    """With a negative `cache_bytes`, it has the first member's."""
    catalog = DerivedCatalog(members, options, cutter)
    view = IndexView(catalog, resident=members[0].resident if catalog.shares_cache else None)
    view.update()
    return view


def cut_view(view: IndexView, cutter: Cutter) -> IndexView:
    return derived([view], CatalogOptions(cache_bytes=-1), cutter)


def with_additions(view: IndexView, layers: tuple[str, ...], sidecar: Folder | None) -> IndexView:
    """The same view of folders that are opened again with more layers, or with a sidecar."""
    if isinstance(old := view.catalog, DerivedCatalog):
        members = [with_additions(member, layers, sidecar) for member in old.members]
        pairs = zip(members, old.members, strict=True)
        added = [n for new, was in pairs for n in new.index.columns if n not in was.index.columns]
        catalog: Catalog = DerivedCatalog(members, _showing(old.options, added), old.cutter)
    else:
        if sidecar and (held := old.options.sidecar) and held.identity != sidecar.identity:
            raise UsageError(
                f"{old.where} is open with the sidecar {held.path}, and takes no other."
            )
        named = tuple(dict.fromkeys([*old.options.layers, *layers]))
        options = old.options._replace(layers=named, sidecar=sidecar or old.options.sidecar)
        catalog = Catalog(old.sources, options)
        catalog.refresh()
        holders = catalog.index.additions.holders
        added = [name for name, layer in holders.items() if layer.name not in old.options.layers]
        if (wider := _showing(options, added)).only != options.only:
            catalog = Catalog(old.sources, wider)
            catalog.refresh()
    reopened = IndexView(catalog, view.predicates, is_fixed=view.is_fixed)
    reopened.show(view.index.handles())
    return reopened


def _showing(options: CatalogOptions, added: Sequence[str]) -> CatalogOptions:
    """An earlier `columns=` does not hide the columns of a layer that is added."""
    if options.only is None:
        return options
    return options._replace(only=tuple(dict.fromkeys([*options.only, *added])))


def whole_episodes(view: IndexView) -> list[IndexView]:
    """For each dataset that a view is made of, the episodes of which it shows any rows."""
    if not isinstance(catalog := view.catalog, DerivedCatalog):
        return [view]
    cuts, found = cuts_of(view.index), []
    handles = cuts.source.subset(np.unique(cuts.position)).handles()
    for part in (part for member in catalog.members for part in whole_episodes(member)):
        part = part if catalog.cutter else derived([part], _for_one(catalog.options, part))
        places = part.index.find(handles)
        found.append(part.chosen(places[places >= 0]))
    return found


def _for_one(options: CatalogOptions, member: IndexView) -> CatalogOptions:
    """Without the changes to columns that only other members have."""
    changes = options.changes and options.changes.of_only(member.index.columns)
    return options._replace(changes=changes, cache_bytes=0)


def packed(view: IndexView) -> dict[str, Any]:
    """What `unpacked` needs in any process. Predicates may be lambdas."""
    with (catalog := view.catalog).lock:
        state = {"ids": view.index.handles(), "is_fixed": view.is_fixed}
        state["predicates"] = cloudpickle.dumps(view.predicates)
        if not isinstance(catalog, DerivedCatalog):
            opened = catalog.sources, catalog.options
            return state | {"catalog": opened, "shards": catalog.shard_names()}
        state["members"] = list(map(packed, catalog.members))
        return state | {"options": catalog.options, "cutter": cloudpickle.dumps(catalog.cutter)}


def unpacked(state: Mapping[str, Any]) -> IndexView:
    if "members" in state:
        members, cutter = list(map(unpacked, state["members"])), cloudpickle.loads(state["cutter"])
        catalog: Catalog = DerivedCatalog(members, state["options"], cutter)
    else:
        catalog = Catalog(*state["catalog"])
        catalog.refresh(state["shards"])
    predicates = cloudpickle.loads(state["predicates"])
    view = IndexView(catalog, predicates, is_fixed=state["is_fixed"])
    view.show(state["ids"])
    if catalog.index.stored.lazy and len(view.index) < len(state["ids"]):
        raise NotFoundError(
            f"{catalog.where} has lost or replaced episodes since this Dataset was pickled. "
            f"Open it again."
        )
    return view
