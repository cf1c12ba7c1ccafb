"""Running a conversion: source by source, each on as many cores as it can use."""

import copy
import itertools
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from collector._cores import usable_cores
from collector._types import JsonObject, Progress
from collector.errors import ConversionError, UsageError
from collector.exchange.identity import FormerImports, equals_before
from collector.exchange.native import Native
from collector.exchange.report import Tally
from collector.exchange.selection import Selection
from collector.exchange.tasks import Output, Result, Share, run_share, selected, store
from collector.formats.containers.lazy import row_bytes
from collector.formats.frames.codec import check_codecs
from collector.index.additions.where import Query, read_query
from collector.index.catalog import Catalog
from collector.index.recoding import Recoding
from collector.schema.columns import (
    FLAG_COLUMNS,
    HAS_OBSERVATION,
    Column,
    check_columns,
    merge_columns,
)
from collector.schema.records import Part
from collector.sources import frames
from collector.sources.source import Episode, Source, describe
from collector.storage.folder import Folder
from collector.storage.pool import Pool
from collector.workers.pool import WORKER_BYTES, WorkerPool, open_pool, unasked_workers
from collector.workers.protocol import pack

#: A smaller source is not split unasked: that would only make more shards.
SHARE_BYTES = 32 << 20
#: Smaller episodes take more time in Python than in compression, so threads would only queue.
_THREADED_EPISODE_BYTES = 64 << 10
_ADVICE = "Convert them separately, or make the columns agree (--columns, --rename, --dtype)."


class Conversion:
    """Looks at the first episode of each source when it is made, so that a mismatch fails early."""

    def __init__(
        self,
        sources: Sequence[Source],
        selection: Selection,
        progress: Progress | None,
        stack: ExitStack,
        *,
        to_shards: bool,
    ) -> None:
        self._to_shards = to_shards
        self._sources, self._selection, self._progress = sources, selection, progress
        self.tallies = [Tally() for _ in sources]
        #: The records met so far, kept only where a later step needs them.
        self.met: dict[str, Part] = {}
        #: As in `Result`, of all sources.
        self.former: dict[str, str] = {}
        self.named: set[str] = set()
        #: For each source, the names that its columns get, and how to make them agree with others.
        self.column_names: list[list[str]] = [[] for _ in sources]
        self.recodings: Sequence[Mapping[str, Recoding]] = [{} for _ in sources]
        #: The folders that are read and written, if processes could reach all that is.
        self.folders: Sequence[Folder] = ()
        self._formers: FormerImports | None = None
        self._dated = False
        self._streams: dict[int, Iterator[Episode]] = {}
        self._bytes = [0] * len(sources)
        self._members: list[tuple[str, Sequence[Column]]] = []
        self._done, self._lock = 0, threading.Lock()
        counts = [source.count for source in sources]
        self._total = None if None in counts else sum(filter(None, counts))
        names: dict[str, None] = {}
        self._metadata: list[JsonObject] = []
        for index in range(len(sources)):
            names |= dict.fromkeys(self._check_first_episode(index, stack))
        if self._members:
            selection.check(names, {c.name: c for _, columns in self._members for c in columns})
        natives = [source for source in sources if isinstance(source, Native)]
        self._query = Query()
        if selection.where:
            tags = [
                of_episode for s in natives for of_episode in s.view.index.additions.tags.values()
            ]
            removed, where = {key for of_episode in tags for key in of_episode}, sources[0].name
            self._query = read_query(selection.where, self._metadata, removed, where)
            self._metadata.clear()
        absent = list(selection.ids or ())
        for source in natives:
            absent = list(itertools.compress(absent, source.view.index.find(absent) < 0))
        if absent and len(natives) == len(sources):
            raise ConversionError(f"No source has an episode with the id {min(absent)!r}.")

    def _check_first_episode(self, index: int, stack: ExitStack) -> list[str]:
        source = self._sources[index]
        stream = source.episodes()
        stack.callback(stream.close)
        seen, names = [], []
        for episode in stream:
            seen.append(episode)
            if episode.steps:
                names = [*episode.columns, *source.unselected]
                sample = copy.copy(episode)
                sample.notes = []
                self._selection.apply(sample)
                check_columns((*describe(sample), *FLAG_COLUMNS))
                if self._to_shards:
                    check_codecs(frames.to_encode(self._selection.codecs), describe(sample))
                    source.notes += frames.notes(sample, self._selection.codecs)
                # An export takes its columns from these, before it has met the later episodes.
                later = source.may_lack_observations and HAS_OBSERVATION not in sample.columns
                flag = [Column(HAS_OBSERVATION, np.dtype(bool), (), optional=True)] * later
                self._members.append((source.name, (*describe(sample), *flag)))
                self.column_names[index] = list(sample.columns)
                self._dated |= episode.created is not None and episode.stored is None
                size = sum(map(row_bytes, sample.columns.values())) * (episode.steps + 1)
                self._bytes[index] = size * (source.count or 0)
                break
        if self._selection.where:
            self._metadata += _metadata_of(source, seen)
        if source.count is None:
            self._streams[index] = itertools.chain(seen, stream)
        else:
            stream.close()
        return names

    def columns(self, held: Sequence[Column] = (), where: str = "") -> dict[str, Column]:
        """The columns of the result. Raises if the sources and the target disagree."""
        return merge_columns([*[(where, held)] * bool(held), *self._members], advice=_ADVICE)

    def match_former_imports(self, target: Catalog | None, resumed: bool) -> None:
        """Know the episodes that the target or a source has under their former ids."""
        natives = [source.view.catalog for source in self._sources if isinstance(source, Native)]
        if len(natives) < len(self._sources) or any(
            catalog.index.stored.lazy for catalog in natives
        ):
            catalogs = [*natives, *filter(None, [target])]
            self._formers = FormerImports(catalogs, dated=self._dated, resumed=resumed) or None

    def _count_progress(self, count: int = 1) -> None:
        if self._progress is not None:
            with self._lock:
                self._done += count
                self._progress(self._done, self._total)

    def _shares(self, first: int, present: dict[str, Part]) -> Iterator[tuple[int, Share, Result]]:
        """Each source as one share, and the result to fill in before the next is taken."""
        for index, source in enumerate(self._sources):
            remember, result = index + 1 < len(self._sources), Result(self.tallies[index])
            share = Share(source, self._selection, self._query, first, present, self.met, remember)
            yield (
                index,
                replace(share, recodings=self.recodings[index], formers=self._formers),
                result,
            )
            self.met |= result.records
            self.former |= result.former
            self.named |= result.named
            first += 0 if isinstance(source, Native) else result.positions

    def _selected_episodes(
        self, index: int, share: Share, result: Result, identify: bool = True
    ) -> Generator[tuple[Episode, Part, Part | None], None, None]:
        with ExitStack() as stack:
            stream = self._streams.get(index) or stack.enter_context(
                closing(share.source.episodes())
            )
            yield from selected(share, stream, result, self._count_progress, identify=identify)

    def episodes(
        self, first: int, present: dict[str, Part], *, identify: bool
    ) -> Iterator[Episode]:
        """The selected episodes that the target lacks, in order, in this thread."""
        identify = identify or bool(present) or len(self._sources) > 1 or bool(self._selection.ids)
        identify = identify or self._query.needs_identity
        for index, share, result in self._shares(first, present):
            for episode, _, known in self._selected_episodes(index, share, result, identify):
                if known is None:
                    yield episode

    def write(
        self,
        output: Output,
        first: int,
        present: dict[str, Part],
        chosen: WorkerPool | None,
    ) -> None:
        workers = None if chosen else self._unasked_workers()
        with output.publisher() as publisher, open_pool(workers) as unasked:
            for index, share, result in self._shares(first, present):
                pool = chosen or (unasked if self._bytes[index] >= WORKER_BYTES else None)
                count = self._split(index, output, pool)
                if not count:
                    with closing(self._selected_episodes(index, share, result)) as found:
                        for episode, head, known in found:
                            store(publisher, episode, head, known, output)
                    continue
                publisher.flush()
                cuts = [(share.source.count or 0) * i // count for i in range(count + 1)]
                shares = [
                    replace(share, start=start, stop=stop, output=output, equals=equals)
                    for (start, stop), equals in zip(
                        itertools.pairwise(cuts), equals_before(share.source, cuts), strict=True
                    )
                ]
                for of_share in self._run(shares, pool):
                    result.add(of_share)
                result.positions = cuts[-1]

    def _unasked_workers(self) -> int | None:
        workers = unasked_workers(max(self._bytes), self.folders) if self.folders else None
        try:
            pack(workers and (self._sources, self._selection, self._query), "A source")
        except UsageError:  # Another package's importer need not pickle.
            return None
        return workers

    def _split(self, index: int, output: Output, pool: WorkerPool | None) -> int:
        """Into how many shares a source is split; 0 to convert it in this thread."""
        episodes = 0 if self._formers else self._sources[index].count or 0
        if pool is not None:
            return min(episodes, pool.size)
        # The other formats' writers compress on several threads themselves.
        large = self._bytes[index] >= max(SHARE_BYTES, episodes * _THREADED_EPISODE_BYTES)
        both = large and output.format == "parquet" and min(episodes, usable_cores()) > 1
        return 2 if both else 0

    def _run(self, shares: list[Share], pool: WorkerPool | None) -> Iterator[Result]:
        if pool is not None:
            for result in pool.map(run_share, shares):
                passed = result.tally.passed
                self._count_progress(
                    result.tally.endings.total() + passed.total() - passed["present"]
                )
                yield result
            return
        with closing(Pool(len(shares))) as threads:
            failed = threading.Event()

            def run(share: Share) -> Result:
                try:
                    return run_share(share, self._count_progress, failed)
                except BaseException:
                    failed.set()
                    raise

            try:
                results = [job.result() for job in [threads.submit(run, s) for s in shares]]
            finally:
                failed.set()  # After Ctrl-C, the threads stop at their next episode.
        yield from results


def _metadata_of(source: Source, first: Sequence[Episode]) -> list[JsonObject]:
    """Of all episodes, or of the `first` if the source can be read only once."""
    if isinstance(source, Native):
        return list(source.view.catalog.index.field("metadata").tolist())
    if source.count is None:
        return [episode.metadata for episode in first]
    with closing(source.episodes()) as episodes:
        return [episode.metadata for episode in episodes if episode.steps]
