"""SequenceLoader: batches of windows."""

import copy
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import cloudpickle

from collector import _args, _fork
from collector._types import StorageOptions
from collector.dataset.dataset import Dataset
from collector.errors import CollectorError, CollectorWarning, UsageError
from collector.load import checkpoint, ranks
from collector.load.batches import BatchReader, Unlike
from collector.load.drawing import Cursor, Drawer, as_sampler
from collector.load.machine import Machine, MachineOptions
from collector.load.mixing import layouts_of, mixture, of_one_share
from collector.load.prefetch import Prefetcher
from collector.load.report import LoaderReport
from collector.load.samplers.prioritized import checked_update
from collector.load.sources import Data, LoaderDatasets
from collector.load.written import Written
from collector.window.finishing import Finishing, Transform, Transforms
from collector.window.goals import Goals
from collector.window.layout import Offsets, Padding
from collector.window.offer import Offer, WindowRules, checked_capacity
from collector.window.rows import RowPlan
from collector.window.windows import Hooks, Sampler


class SequenceLoader:
    """An iterator of batches: dicts of `[batch_size, length, ...]` arrays that the caller owns.

    Batch k depends on the seed, the rank, k and the visible episodes, and on the priorities and
    values given before it is asked for; never on format, sharding, cache, threads, processes or
    prefetch.

    Args:
        data: A Dataset or whatever opens one. A list is one dataset, unless it has `Share`s or
            `weights`. A writer or a recorder gives its folder and every row that it has taken.
        length: The rows in a window. An episode of T steps has T+1. By default 1 with `offsets`.
        sampler: "uniform", "episodes", "recent", "around", "prioritized", "online", "epoch" or
            "stream", or an object like those in `collector.samplers`. Only "epoch" ends.
        transform: A function from batch to batch, or a list of them. It may run on several threads
            at once. One with an `rng` parameter gets the batch's own generator.
        pad: True keeps short episodes, followed by zeros. "before", "after" and "both" let windows
            overhang that side of every episode. Each adds `mask`, true on real rows. "edge" goes
            with `offsets`: it repeats the nearest real row, and adds `mask/<column>`.
        offsets: For a column or a group, its own rows, counted from the window's first.
        frame_skip: Put the window's rows this far apart. Each has the actions that led into it, on
            an axis of their own, and the sum of their rewards.
        goals: By name, a `samplers.Goals`. Adds `<name>/<column>` and `<name>/distance`.
        metadata: Keys of the episodes' metadata. Adds `metadata/<key>`, one value a window.
        capacity: Use only the newest this many steps of each dataset.
        weights: Each dataset's share of a batch.
        missing: "zeros" fills a column that a dataset of a mixture lacks, and adds
            `present/<column>`. A list without weights is then mixed by its members' steps.
        indices: Add `episode_id` and `step`, which say where each row is from.
        follow: Refresh while iterating: about once a second, or after this many seconds.
        timeout: How many seconds `next` may wait for the first window. By default 60 with
            `follow` or a writer. Else 0, and a dataset without a window is refused here.
        rank, world_size: Ranks get different batches; in an epoch, equally many and disjoint ones.
        threads: By default the cores, up to 8; for an object store, the requests worth overlapping.
        prefetch: Batches to make ahead; 0 makes each inside `next`. By default 2, none for small
            batches of light columns, and more for an object store or for helpers.
        processes: Helper processes that decode into the batch; 0 for none. By default one for each
            of this rank's cores but one, where it has four or more, after a second of decoding.
        device: A PyTorch device, or a JAX device or sharding. Batches are copied there ahead of
            time, and transformed there. Text stays on the host.
        device_bytes: Keep the smallest columns that fit into this many bytes on the device.
    """

    def __init__(
        self,
        data: Data | Sequence[Data],
        batch_size: int,
        length: int | None = None,
        *,
        sampler: str | Sampler = "uniform",
        seed: int | None = None,
        columns: Iterable[str] | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        pad: Padding = False,
        offsets: Offsets | None = None,
        frame_skip: int | None = None,
        goals: Mapping[str, Goals] | None = None,
        metadata: Iterable[str] | None = None,
        capacity: int | None = None,
        weights: Sequence[float] | None = None,
        missing: Literal["zeros"] | None = None,
        indices: bool = False,
        follow: bool | float = False,
        timeout: float | None = None,
        rank: int = 0,
        world_size: int = 1,
        threads: int | None = None,
        prefetch: int | None = None,
        processes: int | None = None,
        device: Any = None,
        device_bytes: int = 0,
        storage_options: StorageOptions = None,
    ) -> None:
        self._batch_size = _args.whole_number("batch_size", batch_size, 1, 2**63 - 1)
        self._sampler = as_sampler(sampler)
        hooks = Hooks.of(self._sampler)
        if missing not in (None, "zeros"):
            raise UsageError(f'missing must be "zeros" or None, got {missing!r}.')
        self._fills_missing = missing is not None
        shares = mixture(data, weights, self._fills_missing, storage_options)
        layouts = layouts_of(shares, length, pad, offsets, frame_skip, goals, metadata)
        self._rules = WindowRules(
            layouts[0],
            checked_capacity(capacity),
            bool(hooks.crosses_episodes),
            *_args.place(
                "rank", rank, "world_size", _args.whole_number("world_size", world_size, 1, 2**31)
            ),
        )
        self._given_seed = _args.optional_whole_number("seed", seed, 0)
        self._options = MachineOptions(threads, prefetch, processes, device, device_bytes).checked()
        self._names = None if columns is None else _args.names("columns", columns)
        self._transforms, self._indices = Transforms(transform), bool(indices)
        self._weights = tuple(share.weight for share in shares)
        self._share_transforms = [Transforms(s.transform, bool(self._transforms)) for s in shares]
        if hooks.check_loader:
            hooks.check_loader(self.length, len(shares))
        if hooks.crosses_episodes and any(layout.offsets for layout in layouts):
            raise UsageError(
                f"The windows of {type(self._sampler).__name__} run from one episode into another, "
                f"so offsets from their first row have no meaning. Use another sampler."
            )
        rules = [self._rules._replace(layout=layout) for layout in layouts]
        to_open = None if self._fills_missing else self._names
        self._datasets = LoaderDatasets(shares, rules, to_open, follow, timeout, storage_options)
        places = [member.where for member in self._datasets.members]
        self._start(ranks.common_seed(self._sampler, self._given_seed, places, self._arguments()))
        if not self._datasets.timeout or self._datasets.ready():
            self._look()

    def _start(self, seed: int | None) -> None:
        """Set up everything that is not pickled, at batch 0."""
        #: Whether all ranks are taken to have this seed.
        self._common_seed = seed is not None or self._rules.world_size == 1
        seed = _random_seed() if seed is None else seed
        self._drawer = Drawer(self._sampler, self._batch_size, self._weights, seed, self._rules)
        self._hooks = self._drawer.hooks[0]
        self._cursor = Cursor(0, (None,) * len(self._weights))
        self._written, self._ended, self._duplicate = Written(), False, False
        machine = self._machine = Machine(self._options, self._datasets, self._rules.world_size)
        finishing = Finishing(self._transforms, machine.device, machine.stopwatch.times)
        self._finishing = finishing or None
        self._ahead, self._lock = Prefetcher(), threading.RLock()
        self._reader: BatchReader | None = None
        self._plan: RowPlan | None = None
        self._unlike: Unlike | None = None
        self._planned_columns: object = None
        #: How many batches to make ahead, and how many were served since the episodes changed.
        self._depth = self._unchanged = 0
        _fork.watch(self)

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def length(self) -> int:
        return self._rules.layout.length

    @property
    def seed(self) -> int:
        """The seed in use, also where none was given."""
        return self._drawer.seed

    @property
    def dataset(self) -> Dataset:
        """The dataset that is sampled; the first, if several are mixed."""
        return self._datasets.members[0].opened()

    @property
    def skipped(self) -> list[str]:
        """The ids of the episodes that are left out because they are shorter than a window."""
        with self._lock:
            offers = [member.look() for member in self._datasets.members]
            return [key for offer in offers if offer for key in offer.skipped.ids.tolist()]

    def __iter__(self) -> "SequenceLoader":
        """Go on with the next batch. If a pass has ended, a new one begins."""
        if self._ended:
            self.restart()
        return self

    def __next__(self) -> Any:
        began = time.perf_counter()
        with self._lock:
            if self._datasets.closed or self._duplicate:
                self._check_usable()
            while not self._ended:
                reader = self._reader
                if reader is None or not self._datasets.shows(reader.offers):
                    reader = self._look()
                # Written values may change until the last moment, and transforms must see them.
                late = self._written.columns
                early = None if late else self._finishing
                # A writer's next row would drop what was made ahead, so wait until it pauses.
                depth = self._depth * (not self._datasets.live or self._unchanged > 1)
                try:
                    taken = self._ahead.take(self._drawer, reader, early, self._cursor, depth)
                    if taken is None:
                        self._ended = True
                        break
                    batch, cursor = taken
                    if late:
                        self._written.fill(batch)
                    if (finishing := self._finishing) is not None:
                        if late:
                            batch = finishing(batch, self._drawer.transform_seed(cursor.number - 1))
                        finishing.hand_over(batch)
                except CollectorError as error:
                    if not self._recover(error, reader):
                        raise
                else:
                    self._machine.count_batch(began)
                    self._unchanged += 1
                    self._cursor = cursor
                    return batch
            raise StopIteration

    def __len__(self) -> int:
        """The number of batches in an epoch that begins now. Other samplers have no length."""
        if not self._hooks.count_batches:
            raise TypeError('Only a loader with sampler="epoch" has a length; others never end.')
        with self._lock:
            return self._hooks.count_batches(self._datasets.offers()[0].windows, self._batch_size)

    def __bool__(self) -> bool:
        return True

    def refresh(self) -> int:
        """Refresh the datasets, and return the number of new episodes.

        They can be in the very next batch, as they can after the dataset's own `refresh`.
        """
        with self._lock:
            return self._datasets.refresh()

    def report(self) -> LoaderReport:
        """Say how long training has waited for batches, why, and which argument may help.

        It covers the time since the last report, or else since the first batch.
        """
        with self._lock:
            return self._machine.report(self._plan)

    def restart(self) -> None:
        """Begin a new pass: a newly shuffled epoch, or new streams. Priorities are kept."""
        with self._lock:
            self._ahead.clear()
            self._ended = False
            if not self._hooks.set_priorities:
                self._cursor = Cursor(self._cursor.number, (None,) * len(self._weights))

    def update_priorities(self, batch: Any, priorities: Any) -> None:
        """Give each window of a batch, or each `priority_key`, a priority of 0 or more.

        They apply from the very next batch. Windows that have gone meanwhile are passed over.
        """
        if not self._hooks.set_priorities:
            raise UsageError('update_priorities needs a loader with sampler="prioritized".')
        keys, values = checked_update(batch, priorities)
        with self._lock:
            self._ahead.mark_stale()
            self._drawer.update_priorities(keys, values)

    def write_back(self, batch: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Keep `[batch, length, ...]` arrays for the rows of a batch, in memory.

        From the very next batch on, batches carry each name, and `written/<name>` to say which rows
        have a value. Other rows hold zeros, or the stored column of that name. Only the batch's
        `episode_id` and `step` are used: slice them and the values alike to write fewer rows.
        Transforms then run inside `next`, so that they see the latest values.
        """
        if not self._indices:
            raise UsageError("write_back needs a loader with indices=True.")
        with self._lock:
            reader = self._reader or self._look()
            if not self._written.columns and self._finishing is not None:
                self._ahead.clear()
            self._written.write(batch, values, reader.plan, [o.windows for o in reader.offers])

    def state_dict(self) -> dict[str, Any]:
        """Return what `load_state_dict` needs to go on with the batch that would come next.

        It is plain data, and JSON unless values were written back.
        """
        with self._lock:
            return {
                "version": checkpoint.VERSION,
                "arguments": self._arguments(),
                "seed": self._drawer.seed,
                "common_seed": self._common_seed,
                "cursor": self._drawer.save_cursor(self._cursor),
                "skip": self._cursor.skip,
                "ended": self._ended,
                "episodes": [member.state_dict() for member in self._datasets.members],
                "priorities": self._drawer.save_priorities(),
                "written": self._written.state_dict(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where `state_dict` was called, with its seed.

        The rank, the number of ranks and the batch size may differ from the state's. An epoch then
        goes on with the windows that no rank had served, if all had taken equally many batches.

        Episodes that are newer than the state join at the next refresh. If some of its own have
        gone, the batches cannot be the same, and a warning says so.
        """
        with self._lock:
            checkpoint.check(state, arguments := self._arguments())
            state = checkpoint.with_ids(state, self._datasets.new_ids(state["episodes"]))
            changed = checkpoint.changed(state, arguments)
            ranks.check_seed(self._sampler, state, changed, self._given_seed)
            messages = self._restore(state) + ranks.doubts(self._sampler, state, changed)
            self._cursor = ranks.carried_over(
                self._sampler, state, changed, self._cursor, self._datasets
            )
            for message in messages:
                warnings.warn(message, CollectorWarning, stacklevel=2)

    def for_worker(self, index: int, count: int) -> "SequenceLoader":
        """Return a new loader for worker `index` of `count`, on the same datasets.

        Workers divide this rank as ranks divide the world. `collector.torch` needs no such call.
        """
        index, count = _args.place("index", index, "count", count)
        rules = self._rules
        worker = object.__new__(type(self))
        vars(worker).update(self._settings())
        worker._rules = rules._replace(
            rank=rules.rank + rules.world_size * index, world_size=rules.world_size * count
        )
        worker._datasets = self._datasets.with_rules(worker._rules)
        worker._start(self._given_seed)
        return worker

    def close(self) -> None:
        """Stop the threads and helpers, as dropping the loader does. `state_dict` still works."""
        self._datasets.closed = True
        with self._lock:
            self._ahead.clear()
            self._machine.close()
            self._reader = None

    def __enter__(self) -> "SequenceLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where = ", ".join(member.where for member in self._datasets.members)
        return (
            f"SequenceLoader({where!r}, batch_size={self.batch_size}, length={self.length}, "
            f"sampler={self._sampler!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            settings = cloudpickle.dumps(self._settings())  # Lambdas, too.
            state = self.state_dict()
            return {
                "settings": settings,
                "datasets": self._datasets,
                "state": state,
                "pid": os.getpid(),
            }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(cloudpickle.loads(pickled["settings"]))
        self._datasets = pickled["datasets"].with_rules(self._rules)
        self._start(self._given_seed)
        self._restore(pickled["state"])
        # While a spawned process unpickles its arguments, it does not know its parent yet.
        process = multiprocessing.current_process()
        child = multiprocessing.parent_process() or getattr(process, "_inheriting", False)
        self._duplicate = bool(child) and pickled["pid"] != os.getpid()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._ahead.forget()
        self._duplicate = True

    def _settings(self) -> dict[str, Any]:
        names = "batch_size sampler rules given_seed options names transforms indices"
        names += " share_transforms fills_missing"
        return {f"_{name}": getattr(self, f"_{name}") for name in (*names.split(), "weights")}

    def _arguments(self) -> dict[str, Any]:
        layouts = [member.rules.layout for member in self._datasets.members]
        given = self._batch_size, self._sampler, self._rules, self._weights
        return checkpoint.arguments(*given, layouts)

    def _restore(self, state: Mapping[str, Any]) -> list[str]:
        """Return what the user should be told."""
        self._ahead.clear()
        number, states = copy.deepcopy(state["cursor"])
        self._cursor, self._ended = Cursor(number, tuple(states), state["skip"]), state["ended"]
        self._drawer.seed, self._written = state["seed"], Written(state["written"])
        self._common_seed = ranks.has_common_seed(state, self._given_seed)
        self._drawer.load_priorities(state["priorities"])
        self._reader, self._duplicate = None, False
        return self._datasets.pin(state["episodes"])

    def _look(self) -> BatchReader:
        """Take in the episodes that are visible now. Prefetched batches are dropped."""
        self._reader, self._unchanged = None, 0
        self._ahead.clear()
        offers = self._datasets.offers()
        columns = [offer.index.columns for offer in offers]
        if (plan := self._plan) is None or columns != self._planned_columns:
            plan = self._plan = self._plan_rows(offers)
            self._planned_columns = columns
        windows = self._batch_size
        if self._hooks.count_batches:  # A pass that ends gives no more windows than there are.
            windows = min(windows, int(offers[0].windows.counts.sum()))
        plan.check_size(windows)
        self._written.keep([offer.windows for offer in offers])
        self._depth = self._machine.depth(plan, self._batch_size, self._finishing is not None)
        self._reader = self._machine.reader(offers, plan, self._unlike)
        return self._reader

    def _plan_rows(self, offers: Sequence[Offer]) -> RowPlan:
        members, machine = self._datasets.members, self._machine
        places, layouts = [m.where for m in members], [m.rules.layout for m in members]
        differ = any(layout != layouts[0] for layout in layouts)
        if not (differ or self._fills_missing or any(self._share_transforms)):
            options = self._names, self._indices, bool(self._transforms), self._datasets.live
            return RowPlan(layouts[0], offers, places, *options)
        plans, finishings, times = [], [], machine.stopwatch.times
        for number, transforms in enumerate(self._share_transforms):
            layout, names = of_one_share(layouts[number], self._names, offers, number)
            flags = self._indices, bool(self._transforms or transforms), self._datasets.live, differ
            plans.append(RowPlan(layout, [offers[number]], [places[number]], names, *flags))
            finishings.append(Finishing(transforms, machine.device if transforms else None, times))
        self._unlike = Unlike(plans, finishings, places, self._fills_missing)
        return max(plans, key=lambda plan: plan.window_bytes)

    def _recover(self, error: CollectorError, reader: BatchReader) -> bool:
        pairs = zip(self._datasets.members, reader.offers, strict=True)
        return any(m.recover(error, o) for m, o in pairs)

    def _check_usable(self) -> None:
        """Refuse to go on when closed. As a copy in a worker, differ from the others or warn."""
        if self._datasets.closed:
            raise UsageError(f"{self!r} is closed. Make a new one.")
        self._duplicate = False
        if self._given_seed is None:
            self._drawer.seed, self._common_seed = _random_seed(), self._rules.world_size == 1
            if self._hooks.crosses_episodes:
                self.restart()
        if self._given_seed is not None or self._hooks.count_batches:
            warnings.warn(
                "This loader was copied into a worker process, where it draws the same windows as "
                "every other copy. Iterate over loader.for_worker(index, count) instead.",
                CollectorWarning,
                stacklevel=3,
            )


class Position:
    """Where a loader is in its batches, for a wrapper that serves them from several workers."""

    def __init__(self, loader: SequenceLoader) -> None:
        self._loader = loader

    @property
    def hooks(self) -> Hooks:
        return self._loader._hooks

    @property
    def cursor(self) -> Cursor:
        """That of the batch that comes next."""
        return self._loader._cursor

    @property
    def has_ended(self) -> bool:
        return self._loader._ended

    def saved(self, cursor: Cursor) -> Any:
        """The cursor as `state_dict` holds it."""
        return self._loader._drawer.save_cursor(cursor)

    def changed_arguments(self, state: Mapping[str, Any]) -> set[str]:
        return checkpoint.changed(state, self._loader._arguments())

    def interleave(self, count: int, cursor: Cursor | None) -> None:
        """As one of `count` copies that take turns, make every `count`-th batch from `cursor`."""
        loader = self._loader
        independent = loader._hooks.independent_batches
        prioritized = loader._hooks.set_priorities is not None
        if loader._datasets.live:
            raise UsageError(
                "DataLoader workers cannot see the rows that a writer holds in this process. Use "
                "num_workers=0, or give the loader the writer's folder with follow=True."
            )
        if prioritized or (count > 1 and loader._datasets.follows and not independent):
            what = "priorities" if prioritized else "episodes as they follow the folder"
            raise UsageError(
                f"{type(loader._sampler).__name__} cannot run in DataLoader workers here, since "
                f"each would have its own {what}. Use num_workers=0: the loader has threads of its "
                f"own."
            )
        loader._ahead.clear()
        loader._drawer.every, loader._duplicate = count, False
        if cursor is not None:
            loader._cursor, loader._ended = cursor, False
        loader._machine.leave_cores_to_workers()
        loader._reader = None


def _random_seed() -> int:
    """Small enough for any JSON reader, and drawn without touching a generator of the user's."""
    return int.from_bytes(os.urandom(8), "big") >> 11
