"""verify: reads every byte of a dataset, and lists what is wrong with it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collector import _checks
from collector.dataset import marker
from collector.dataset.entries import Entry, entries_of, gap_message, join
from collector.dataset.listing import Sources, find_sources, scan, try_open
from collector.dataset.reading import stream_cache
from collector.errors import CollectorError, CorruptShardError, NotFoundError, SchemaError
from collector.formats import locator
from collector.formats.shard import BlockShard, Shard, empty_rows, finished_rows
from collector.schema.columns import FLAGS, Column, merge_columns
from collector.schema.records import flag_arrays, sum_rewards
from collector.storage.blocks import damaged
from collector.storage.codecs import as_bytes, crc32
from collector.storage.folder import Folder, StorageOptions
from collector.storage.pool import Pool

_READ_BYTES = 2**24


class Problem(NamedTuple):
    """One finding. `message` names the file, and says what to do."""

    path: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class VerifyReport:
    """`episodes` and `steps` count what the sound shards hold. A report is true if it is `ok`."""

    shards: int
    episodes: int
    steps: int
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count = len(self.problems)
        verdict = f"{count} problem{'s' * (count > 1)}" if count else "ok"
        counts = f"{self.shards:,} shards, {self.episodes:,} episodes, {self.steps:,} steps"
        return "\n".join([*map(str, self.problems), f"{verdict}: {counts}"])


ShardTask = tuple[Folder, str]
Outcome = CollectorError | None
#: Applies a function to tasks, in any process, and gives the results in the tasks' order.
Mapper = Callable[[Callable[[ShardTask], Outcome], Sequence[ShardTask]], Iterable[Outcome]]
Progress = Callable[[int, int], None]


def verify(
    path: Sources, *, storage_options: StorageOptions = None, progress: Progress | None = None
) -> VerifyReport:
    """Check every shard's checksums, and that its stock reader sees the same values.

    Also checks that the shards agree in their columns and records, and that no episode lacks a
    part. `progress(done, total)` counts shards. Only a path that cannot be listed raises.
    """
    return verify_with(None, path, storage_options, progress)


def verify_with(
    mapper: Mapper | None, path: Sources, storage_options: StorageOptions, progress: Progress | None
) -> VerifyReport:
    sources = find_sources(path, storage_options)
    outcomes: dict[str, Outcome] = {}
    while True:  # Again if housekeeping took a shard away meanwhile.
        scans = [scan(source) for source in sources]
        shards = [shard for found in scans for shard in found.shards.values()]
        todo = [shard for shard in shards if shard.where not in outcomes]
        tasks = [(shard.folder, shard.name) for shard in todo]
        results = (mapper or _map_on_threads)(check_file, tasks)
        for done, (shard, outcome) in enumerate(zip(todo, results, strict=True), 1):
            outcomes[shard.where] = outcome
            if progress is not None:
                progress(done, len(todo))
        if not any(isinstance(outcomes[shard.where], NotFoundError) for shard in todo):
            break
    problems = []
    for source, found in zip(sources, scans, strict=True):
        folder = source.folder
        if marker.MARKER in found.names:
            problems.append(Problem(folder.where(marker.MARKER), str(marker.unfinished(folder))))
        problems += [Problem(folder.where(name), str(e)) for name, e in found.failures.items()]
    problems += [Problem(s.where, str(outcomes[s.where])) for s in shards if outcomes[s.where]]
    episodes = _check_together([s for s in shards if not outcomes[s.where]], problems)
    count = len(shards) + sum(len(found.failures) for found in scans)
    if not count and not problems:
        where = ", ".join(map(str, sources))
        problems.append(Problem(where, f"{where} holds no shard. Subfolders are not searched."))
    return VerifyReport(count, len(episodes), sum(entry.rows - 1 for entry in episodes), problems)


def _map_on_threads(
    function: Callable[[ShardTask], Outcome], tasks: Sequence[ShardTask]
) -> Iterator[Outcome]:
    with contextlib.closing(Pool(min(4, _checks.usable_cores()))) as pool:
        for future in [pool.submit(function, task) for task in tasks]:
            yield future.result()


def _check_together(shards: Sequence[Shard], problems: list[Problem]) -> list[Entry]:
    distinct = {id(shard.columns): shard for shard in shards}
    agreed: list[tuple[str, Sequence[Column]]] = []
    for shard in distinct.values():
        try:
            merge_columns([*agreed, (shard.where, shard.columns)])
            agreed.append((shard.where, shard.columns))
        except SchemaError as error:
            problems.append(Problem(shard.where, str(error)))
    pieces = defaultdict(list)
    for shard in shards:
        for entry in entries_of(shard):
            pieces[entry.part.id].append(entry)
    episodes = []
    for listed in pieces.values():
        try:
            whole = len(listed) == 1 and not listed[0].part.start
            joined, gap = (listed[0], None) if whole else join(listed)
        except CorruptShardError as error:
            problems.append(Problem(str(error.path), str(error)))
            continue
        if gap is not None:
            problems.append(Problem(listed[-1].shard.where, gap_message(listed, gap)))
        if joined is not None:
            episodes.append(joined)
    return episodes


def check_file(task: ShardTask) -> Outcome:
    """Read one shard in full; return what is wrong with it, if anything."""
    shard = try_open(*task)
    if not isinstance(shard, Shard):
        return shard
    try:
        if isinstance(shard, BlockShard):
            # First, so that a stock reader never sees bytes other than those that were written.
            _check_bytes(shard)
            _check_records(shard)
        _compare_with_stock(shard)
    except CollectorError as error:
        return error
    return None


def _check_bytes(shard: BlockShard) -> None:
    crc, position = 0, shard.locator.position
    for start, stop in ((0, position), (position + locator.SIZE, shard.size)):
        for offset in range(start, stop, _READ_BYTES):
            crc = crc32(shard.folder.read(shard.name, offset, min(_READ_BYTES, stop - offset)), crc)
    if crc != shard.locator.file_crc:
        raise damaged(shard.where, "the checksum of the file is wrong")


def _check_records(shard: Shard) -> None:
    columns, flags = {column.name: column for column in shard.columns}, flag_arrays(shard.parts)
    for name in FLAGS:
        if not np.array_equal(shard.read(columns[name], 0, shard.rows), flags[name]):
            raise damaged(shard.where, f"column {name!r} contradicts the episode records")
    if "reward" in columns:
        rewards = shard.read(columns["reward"], 0, shard.rows)
        for part, _, row, _ in entries_of(shard):
            own = rewards[row : row + part.rows]
            if not part.start and math.isfinite(total := sum_rewards(own)):
                slack = 1e-9 * sum_rewards(np.abs(own.astype(np.float64)))
                if not abs(total - part.total_reward) <= slack:
                    raise damaged(shard.where, f"the return of episode {part.id} is not its sum")


def _compare_with_stock(shard: Shard) -> None:
    made_up = FLAGS if shard.version == 0 else ()
    columns = [column for column in shard.columns if column.name not in made_up]
    with shard.folder.open(shard.name) as file:
        try:
            with contextlib.closing(shard.format.stock_reader(file)) as stock:
                if set(stock.names()) - set(made_up) != {column.name for column in columns}:
                    raise ValueError("it finds other columns")
                for column in columns:
                    _compare_column(shard, column, stock.chunks(column.name, column))
        except CollectorError:
            raise
        except Exception as error:  # Each library has errors of its own.
            raise damaged(shard.where, f"its stock reader disagrees ({error})") from error


def _compare_column(shard: Shard, column: Column, pieces: Iterable[np.ndarray]) -> None:
    row = 0
    with stream_cache() as cache:
        for theirs in pieces:
            ours = empty_rows(column, min(len(theirs), shard.rows - row))
            shard.read_into(column, row, ours, cache)
            ours = finished_rows(column, ours)
            if column.text or ours.shape != theirs.shape:
                same = np.array_equal(ours, theirs)
            else:
                native = theirs.astype(ours.dtype, casting="equiv", copy=False)
                same = np.array_equal(as_bytes(ours), as_bytes(native))
            if not same:
                raise ValueError(f"it reads other values in column {column.name!r}")
            row += len(theirs)
    if row != shard.rows:
        raise ValueError(f"it finds {row} rows in column {column.name!r}, not {shard.rows}")
