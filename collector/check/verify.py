"""verify: reads every byte of a dataset, and lists what is wrong with it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collector import _args
from collector._types import PathOrUrl, Progress, StorageOptions
from collector.check.alignment.by_statistics import Alignment
from collector.check.integrity import NotFiniteError, Outcome, check_file
from collector.check.quarantine import Quarantined, quarantine_shard
from collector.curate.freeze import Comparison, compare_with_frozen
from collector.curate.layers import stored_layers
from collector.dataset.conflicts import value_conflict
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import IndexView
from collector.dataset.saved import (
    SavedView,
    differences,
    leaves,
    open_view,
    read_view,
    saved_view_of,
)
from collector.errors import (
    CollectorError,
    CollectorWarning,
    CorruptShardError,
    NotFoundError,
    SchemaError,
    UsageError,
)
from collector.formats.scan import Mapper, Scan
from collector.formats.shard import Shard
from collector.index import marker
from collector.index.additions.files import FROZEN, LAYERS, VIEWS, layer_folder
from collector.index.additions.homes import Homes
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.joining import StoredPart, conflict_message, join, parts_by_id
from collector.index.listing import FolderSource, Sources, find_sources
from collector.schema.columns import Column, merge_columns
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.storage.pool import Pool, shard_threads
from collector.workers.pool import open_pool, unasked_workers

_LISTED = 10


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
    #: For a frozen dataset, its fingerprint then, and the ids of the episodes added since.
    fingerprint: str | None = None
    new: list[str] = field(default_factory=list)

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
        if self.fingerprint is not None:
            added = f" {_args.counted(len(self.new), 'new episode')} since: " * bool(self.new)
            added += ", ".join(self.new[:_LISTED]) + ", ..." * (len(self.new) > _LISTED)
            lines.append(f"Compared with the frozen {self.fingerprint}.{added}")
        if self.alignment is not None and self.alignment.verdict != "shifted":
            lines.append(str(self.alignment))
        return "\n".join([*lines, f"{verdict}: {', '.join(_args.counted(*c) for c in counts)}"])


def verify(
    path: Sources | Dataset,
    *,
    view: str | None = None,
    alignment: bool = False,
    env: str | None = None,
    env_options: Mapping[str, Any] | None = None,
    quarantine: bool = False,
    storage_options: StorageOptions = None,
    sidecar: PathOrUrl | None = None,
    progress: Progress | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> VerifyReport:
    """Check every shard's checksums, and that its stock reader sees the same values.

    Also checks that the shards agree in their columns and records, and that no episode lacks a
    part. Damage is reported, not raised. Layers, tags and the card are checked too, and after
    `freeze`, that no episode is missing or changed.

    NaN or infinity in an observation or an action is a problem too.

    Args:
        path: For a Dataset, all of its folders are checked, and the view that it was opened as.
        view: Also check that this saved view gives the values that it was saved with.
        alignment: Also test whether the actions lie one row off. If so, that is a problem.
        env, env_options: The environment in which that test replays episodes, as for `replay`.
        quarantine: Move damaged shards to the subfolder `quarantine`, and keep their intact
            episodes in new shards.
        sidecar: As for `Dataset`.
        progress: Called with the number of shards done, and their total.
        workers, ray: Check shards in this many processes, or on a Ray cluster, as for `collect`.
            By default, a large dataset on a disk gets a process for each core, and others threads.
    """
    if (env or env_options) and not alignment:
        raise UsageError("env and env_options (--env, --env-option) need alignment (--alignment).")
    if isinstance(path, Dataset):
        catalog = view_of(path).catalog
        sources = [s for s in catalog.sources if isinstance(s, FolderSource)]
        sidecar_folder = catalog.homes.sidecar.folder if catalog.homes.sidecar else None
        view = view or getattr(saved_view_of(view_of(path)), "name", None)
    else:
        sources, sidecar_folder = find_sources(path, storage_options), None
    sidecar_folder = sidecar_folder if sidecar is None else locate(sidecar, storage_options)
    saved = None if view is None else read_view(sidecar_folder or sources[0].folder, view)
    if saved is not None:
        stated = {
            at: leaf.get("source_options", {})
            for leaf in leaves(saved.opening)
            for at in leaf["sources"]
        }
        sources = [s._replace(options=stated.get(at, {})) for at, s in enumerate(sources)]
    outcomes: dict[str, Outcome] = {}
    problems: list[Problem] = []
    moved: list[Quarantined] = []
    with open_pool(workers, ray, [source.folder for source in sources]) as pool:
        scans = _check_files(sources, outcomes, pool.map if pool else None, progress)
        if quarantine and any(found.card is not None for found in scans):
            raise UsageError("Another library's dataset is never changed. Leave out quarantine.")
        foreign = []
        for found in scans:
            if found.check:
                with _mapper(list(found.shards.values()), pool.map if pool else None) as apply:
                    foreign.append(found.check(apply, progress))
    problems += [Problem(*problem) for found in foreign for problem in found.problems]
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
        sound += [shard for shard in _ours(found).values() if _is_sound(outcomes[shard.where])]
    pruned = frozenset().union(*(found.pruned for found in scans))
    episodes = _check_together(sound, pruned, problems)
    count, where = sum(len(f.shards) + len(f.failures) for f in scans), ", ".join(map(str, sources))
    if not count and not problems:
        problems.append(Problem(where, f"{where} holds no shard. Subfolders are not searched."))
    fingerprint, new = None, list[str]()
    homes = Homes(sources, sidecar_folder)
    homes.refresh(scans, functools.partial(_note, problems))
    if missing := homes.missing_sidecar():
        problems.append(Problem(str(sidecar), missing))
    for home in homes.all():
        for name in stored_layers(home.folder) if LAYERS in home.names else ():
            layer = verify(layer_folder(home.folder, name), quarantine=quarantine)
            problems += layer.problems
            moved += layer.quarantined
        # A folder's own list is of that folder alone, with its own tags.
        beside = home.folder if home is homes.sidecar else None
        listed_sources = [s for s in sources if beside or s.folder.identity == home.folder.identity]
        if FROZEN in home.names and (
            compared := _check_frozen(home.folder, listed_sources, beside, outcomes, problems)
        ):
            fingerprint, new = compared.fingerprint, new + compared.new
    if saved is not None:
        problems += _check_view(saved, sources, sidecar_folder)
        fingerprint, new = saved.fingerprint, []
    verdict = None
    if alignment and not problems:
        from collector.check.alignment.by_replay import (
            check_alignment,  # It imports the environments.
        )

        place: Any = {"sidecar": sidecar, "storage_options": storage_options}
        data = (
            path
            if isinstance(path, Dataset)
            else Dataset(path, view=view, mixed_fps=True, cache_bytes=0, **place)
        )
        verdict = check_alignment(data, env, env_options)
        if verdict.verdict == "shifted":
            problems.append(Problem(where, str(verdict)))
    steps = sum(stored.part.stop - 1 for stored in episodes)
    steps += sum(found.steps for found in foreign)
    total = len(episodes) + sum(found.episodes for found in foreign)
    return VerifyReport(count, total, steps, problems, moved, verdict, fingerprint, new)


def _check_view(
    saved: SavedView, sources: Sequence[FolderSource], sidecar: Folder | None
) -> list[Problem]:
    where = (sidecar or sources[0].folder).where(f"{VIEWS}/{saved.name}.json")
    options = CatalogOptions(skip=True, unfinished_ok=True, sidecar=sidecar)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CollectorWarning)  # They become problems.
            found = differences(open_view(saved, sources, options), saved)
    except CollectorError as error:
        found = [str(error)]
    return [Problem(where, f"The view {saved.name!r} is not as it was saved. {s}") for s in found]


def _note(problems: list[Problem], where: str, error: Exception | None) -> None:
    if error is not None:
        problems.append(Problem(where, str(error)))


def _check_frozen(
    home: Folder,
    sources: Sequence[FolderSource],
    sidecar: Folder | None,
    outcomes: dict[str, Outcome],
    problems: list[Problem],
) -> Comparison | None:
    """The episodes of damaged shards count as missing."""
    where = home.where(FROZEN)
    options = CatalogOptions(
        skip=True, unfinished_ok=True, quiet=True, sidecar=sidecar, mixed_fps=True
    )
    view = IndexView(Catalog(sources, options))
    try:
        view.catalog.refresh()
        for error in outcomes.values():
            if isinstance(error, CorruptShardError):
                view.catalog.discard(error)
        view.refresh()
        compared = compare_with_frozen(Dataset(view), home)
    except CollectorError as error:
        problems.append(Problem(where, f"Cannot compare with {where}: {error}"))
        return None
    advice = "Restore it from a copy or, if that was meant, run `collector freeze` again."
    found = dict.fromkeys(compared.missing, "is missing")
    found |= {key: f"has changed in its {what}" for key, what in compared.changed.items()}
    problems += [
        Problem(where, f"Episode {key} of {view.where} {what} since it was frozen. {advice}")
        for key, what in found.items()
    ]
    return compared


def _is_sound(outcome: Outcome) -> bool:
    return outcome is None or isinstance(outcome, NotFiniteError)


def _ours(found: Scan) -> dict[str, Shard]:
    return {} if found.check else found.shards


def _failures(found: Scan, outcomes: dict[str, Outcome]) -> dict[str, Exception]:
    checked = {name: outcomes[shard.where] for name, shard in _ours(found).items()}
    return {**found.failures, **{name: e for name, e in checked.items() if e is not None}}


def _check_files(
    sources: Sequence[FolderSource],
    outcomes: dict[str, Outcome],
    chosen: Mapper | None,
    progress: Progress | None,
) -> list[Scan]:
    """Add the shards that `outcomes` lacks; again if housekeeping took one away meanwhile."""
    while True:
        scans = [source.scan({}) for source in sources]
        todo = [s for found in scans for s in _ours(found).values() if s.where not in outcomes]
        with _mapper(todo, chosen) as apply:
            results = apply(check_file, [(s.folder, s.name) for s in todo])
            for done, (shard, outcome) in enumerate(zip(todo, results, strict=True), 1):
                outcomes[shard.where] = outcome
                if progress is not None:
                    progress(done, len(todo))
        if not any(isinstance(outcomes[shard.where], NotFoundError) for shard in todo):
            return scans


@contextlib.contextmanager
def _mapper(shards: Sequence[Shard], chosen: Mapper | None) -> Iterator[Mapper]:
    """The one that the caller has `chosen`, or else the quickest for these shards."""
    size = sum(shard.rows * sum(c.row_bytes for c in shard.columns) for shard in shards)
    workers = None if chosen else unasked_workers(size, {shard.folder for shard in shards})
    with open_pool(workers) as pool:
        yield pool.map if pool else chosen or _map_on_threads


def _map_on_threads(function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    with contextlib.closing(Pool(shard_threads())) as pool:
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
