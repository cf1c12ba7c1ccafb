"""verify: reads every byte of a dataset, and lists what is wrong with it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collector import _args
from collector._types import Progress, StorageOptions
from collector.dataset import marker
from collector.dataset.conflicts import value_conflict
from collector.dataset.dataset import Dataset
from collector.dataset.joining import StoredPart, conflict_message, join, parts_by_id
from collector.dataset.listing import FolderSource, Scan, Sources, find_sources
from collector.dataset.maintain.alignment import Alignment, check_dataset_alignment
from collector.dataset.maintain.integrity import Outcome, check_file
from collector.dataset.maintain.quarantine import Quarantined, quarantine_shard
from collector.errors import CorruptShardError, NotFoundError, SchemaError
from collector.formats.shard import Shard
from collector.schema.columns import Column, merge_columns
from collector.storage.pool import Pool
from collector.workers.pool import open_pool

#: Applies a function to tasks, in any process, and gives the results in the tasks' order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Problem(NamedTuple):
    """One finding. `message` names the file, and says what to do."""

    path: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class VerifyReport:
    """`episodes` and `steps` count what the sound shards hold. A report is true if it is `ok`.

    Shards that were `quarantined` are among the `problems` of the run that moved them.
    """

    shards: int
    episodes: int
    steps: int
    problems: list[Problem]
    quarantined: list[Quarantined] = field(default_factory=list)
    alignment: Alignment | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count = len(self.problems)
        verdict = _args.counted(count, "problem") if count else "ok"
        counts = [(self.shards, "shard"), (self.episodes, "episode"), (self.steps, "step")]
        lines = [*map(str, self.problems), *map(str, self.quarantined)]
        if self.alignment is not None and self.alignment.verdict != "shifted":
            lines.append(str(self.alignment))
        return "\n".join([*lines, f"{verdict}: {', '.join(_args.counted(*c) for c in counts)}"])


def verify(
    path: Sources,
    *,
    alignment: bool = False,
    quarantine: bool = False,
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> VerifyReport:
    """Check every shard's checksums, and that its stock reader sees the same values.

    Also checks that the shards agree in their columns and records, and that no episode lacks a
    part. Damage is reported, not raised.

    Args:
        alignment: Also test whether the actions lie one row off. If so, that is a problem.
        quarantine: Move damaged shards to the subfolder `quarantine`, and keep their intact
            episodes in new shards.
        progress: Called with the number of shards done, and their total.
        workers, ray: Check shards in this many processes, or on a Ray cluster, as for `collect`.
            By default, on threads.
    """
    sources = find_sources(path, storage_options)
    outcomes: dict[str, Outcome] = {}
    problems: list[Problem] = []
    moved: list[Quarantined] = []
    with open_pool(workers, ray, [source.folder for source in sources]) as pool:
        scans = _check_files(sources, outcomes, pool.map if pool else _map_on_threads, progress)
    if quarantine:
        for source, found in zip(sources, scans, strict=True):
            for name, error in _failures(found, outcomes).items():
                if isinstance(error, CorruptShardError):
                    problems.append(Problem(source.folder.where(name), str(error)))
                    moved.append(quarantine_shard(source.folder, name))
        sources = [s for s in sources if str(s) not in {item.path for item in moved}]
        scans = _check_files(sources, outcomes, _map_on_threads, None) if moved else scans
    sound: list[Shard] = []
    for source, found in zip(sources, scans, strict=True):
        folder = source.folder
        if marker.MARKER in found.names:
            problems.append(Problem(folder.where(marker.MARKER), str(marker.unfinished(folder))))
        problems += [
            Problem(folder.where(n), str(e)) for n, e in _failures(found, outcomes).items()
        ]
        sound += [shard for shard in found.shards.values() if outcomes[shard.where] is None]
    pruned = frozenset().union(*(found.pruned for found in scans))
    episodes = _check_together(sound, pruned, problems)
    count, where = sum(len(f.shards) + len(f.failures) for f in scans), ", ".join(map(str, sources))
    if not count and not problems:
        problems.append(Problem(where, f"{where} holds no shard. Subfolders are not searched."))
    verdict = None
    if alignment and not problems:
        verdict = check_dataset_alignment(
            Dataset(path, cache_bytes=0, storage_options=storage_options)
        )
        if verdict.verdict == "shifted":
            problems.append(Problem(where, str(verdict)))
    steps = sum(stored.part.stop - 1 for stored in episodes)
    return VerifyReport(count, len(episodes), steps, problems, moved, verdict)


def _failures(found: Scan, outcomes: dict[str, Outcome]) -> dict[str, Exception]:
    checked = {name: outcomes[shard.where] for name, shard in found.shards.items()}
    return {**found.failures, **{name: e for name, e in checked.items() if e is not None}}


def _check_files(
    sources: Sequence[FolderSource],
    outcomes: dict[str, Outcome],
    apply: Mapper,
    progress: Progress | None,
) -> list[Scan]:
    """Add the shards that `outcomes` lacks; again if housekeeping took one away meanwhile."""
    while True:
        scans = [source.scan({}) for source in sources]
        todo = [s for found in scans for s in found.shards.values() if s.where not in outcomes]
        results = apply(check_file, [(s.folder, s.name) for s in todo])
        for done, (shard, outcome) in enumerate(zip(todo, results, strict=True), 1):
            outcomes[shard.where] = outcome
            if progress is not None:
                progress(done, len(todo))
        if not any(isinstance(outcomes[shard.where], NotFoundError) for shard in todo):
            return scans


def _map_on_threads(function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    with contextlib.closing(Pool(min(4, _args.usable_cores()))) as pool:
        for future in [pool.submit(function, task) for task in tasks]:
            yield future.result()


def _check_together(
    shards: Sequence[Shard], pruned: frozenset[str], problems: list[Problem]
) -> list[StoredPart]:
    agreed: list[tuple[str, Sequence[Column]]] = []
    for shard in {id(shard.columns): shard for shard in shards}.values():
        try:
            merge_columns([*agreed, (shard.where, shard.columns)])
            agreed.append((shard.where, shard.columns))
        except SchemaError as error:
            problems.append(Problem(shard.where, str(error)))
    episodes = []
    for listed in parts_by_id(shards, pruned).values():
        head, _, problem = join(listed)
        if head is not None and len(listed) > 1:
            with contextlib.suppress(SchemaError, NotFoundError):  # Reported above, or tidied away.
                if pair := value_conflict(listed):
                    problems.append(Problem(pair[1].shard.where, conflict_message(*pair, "values")))
        if problem is not None:
            problems.append(Problem(listed[-1].shard.where, problem))
        if head is not None:
            episodes.append(head)
    return episodes
