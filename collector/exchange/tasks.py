"""A share of a conversion: some episodes of one source, written to shards of their own."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from collector.errors import CollectorError, ConversionError, SchemaError
from collector.exchange.identity import FormerImports
from collector.exchange.report import Tally
from collector.exchange.selection import Selection, episode_field, recode
from collector.index.additions.where import Query
from collector.index.recoding import Recoding
from collector.schema.content_ids import is_content_id
from collector.schema.environment import Environment
from collector.schema.records import Part, to_datetime
from collector.schema.values import as_metadata
from collector.sources import frames
from collector.sources.source import Episode, Options, Source, describe, environment_of
from collector.storage.folder import Folder
from collector.write.chunk import Chunk
from collector.write.parts import Stored
from collector.write.publisher import Publisher

#: The longest that converted episodes wait for their shard, and so what a crash can cost.
_FLUSH_SECONDS = 30.0
_QUEUE_BYTES = 16 << 20


@dataclass(frozen=True)
class Output:
    """Where and how shards are written."""

    folder: Folder
    format: str
    part_bytes: int
    options: Mapping[str, Any]
    codecs: frames.Choices

    @contextmanager
    def publisher(self, threads: int | None = None) -> Iterator[Publisher]:
        publisher = Publisher(
            self.folder,
            self.format,
            flush_seconds=max(_FLUSH_SECONDS, self.folder.commit_seconds),
            threads=threads,
            codecs=frames.to_encode(self.codecs),
            **self.options,
        )
        publisher.queue_bytes = _QUEUE_BYTES
        try:
            yield publisher
        except BaseException:
            with suppress(CollectorError):  # Keep what is done; the first error says more.
                publisher.close()
            raise
        publisher.close()


@dataclass
class Share:
    """Positions `start` to `stop` of a source. It pickles, and running it twice does no harm.

    An undated episode is created `first` seconds plus its position after 1970. `present` has the
    records in the target, and `earlier` those of earlier sources; `remember` returns this one's.
    """

    source: Source
    selection: Selection
    #: What the selection's `where` means for these sources.
    query: Query
    first: int
    present: Mapping[str, Part]
    earlier: Mapping[str, Part]
    remember: bool
    start: int = 0
    stop: int | None = None
    output: Output | None = None
    recodings: Mapping[str, Recoding] = field(default_factory=dict)
    #: How often each digest comes before `start`.
    equals: Counter[str] = field(default_factory=Counter)
    #: If there are any. They do not pickle, so such a source is not split.
    formers: FormerImports | None = None


@dataclass
class Result:
    tally: Tally = field(default_factory=Tally)
    records: dict[str, Part] = field(default_factory=dict)
    positions: int = 0
    #: By an episode's id, the former one under which the target has it.
    former: dict[str, str] = field(default_factory=dict)
    #: Those of the selection's ids that name an episode.
    named: set[str] = field(default_factory=set)

    def add(self, other: "Result") -> None:
        self.tally.add(other.tally)
        self.records |= other.records
        self.named |= other.named


def run_share(
    share: Share, tick: Callable[[], None] | None = None, cancel: threading.Event | None = None
) -> Result:
    """Convert a share with a writer of its own. This is what a worker is given to call."""
    if share.output is None:
        raise ConversionError("A share without an output cannot be run on its own.")
    result, episodes = Result(), share.source.episodes(share.start, share.stop)
    with share.output.publisher(threads=1) as publisher, closing(episodes):
        for episode, head, known in selected(share, episodes, result, tick):
            if cancel is not None and cancel.is_set():
                break
            store(publisher, episode, head, known, share.output)
    return result


def selected(
    share: Share,
    episodes: Iterable[Episode],
    result: Result,
    tick: Callable[[], None] | None = None,
    *,
    identify: bool = True,
) -> Iterator[tuple[Episode, Part, Part | None]]:
    """Yield each episode that has rows to store, its record, and the record stored so far.

    Without `identify` no id is worked out, which spares a dry run from reading rows.
    """
    selection, tally = share.selection, result.tally
    environment = lru_cache(maxsize=16)(selection.environment)
    imported, equals = environment_of(share.source), share.equals.copy()
    reordered = any(recoding.order is not None for recoding in share.recodings.values())
    for episode in episodes:
        result.positions = episode.position + 1
        if tick is not None:
            tick()
        if not episode.steps and episode.stored is None:
            tally.passed["empty"] += 1
            continue
        if not _is_selected(share, episode, result, equals if identify else None):
            tally.passed["unselected"] += 1
            continue
        head = episode.stored or _record(episode, share.first, imported, identify)
        # The spaces of an environment do not describe elements in another order.
        head = head._replace(environment=None if reordered else environment(head.environment))
        formers = share.formers if share.formers and is_content_id(head.id) else None
        if formers and (copy := formers.find(episode, selection.new_name)):
            result.former[head.id] = episode.id = copy.id
            head = head._replace(id=copy.id, created=copy.created, group=copy.group)
        earlier = share.earlier.get(head.id)
        known = earlier or share.present.get(head.id)
        if known is not None and (episode.stored is None or is_content_id(head.id)):
            # These depend on its place in its source, and on the order of the sources.
            head = head._replace(created=known.created, metadata=known.metadata)
        episode.created = to_datetime(head.created)
        selection.apply(episode)
        recode(episode, share.recodings)
        needed = known is None or _adds_to(known, head, episode)
        if earlier is None:
            tally.count(episode)
        else:
            tally.passed["repeated"] += 1
            tally.steps += head.stop - earlier.stop if needed else 0
        if share.remember or known is not None:
            result.records[head.id] = head if needed or known is None else known
        if needed:
            yield episode, head, known
        elif earlier is None:
            tally.passed["present"] += 1


def _is_selected(
    share: Share, episode: Episode, result: Result, equals: Counter[str] | None
) -> bool:
    """An episode that `where` leaves out is identified too: a later one may be equal to it."""
    selection = share.selection
    if not selection.admits(episode):
        return False
    if equals is not None and episode.stored is None:
        episode.identify(equals, Options(columns=selection.columns).wants)
    if not share.query.holds(episode.metadata, partial(episode_field, episode)):
        return False
    if selection.ids is not None:
        if (name := selection.name_of(episode)) is None:
            return False
        result.named.add(name)
    return True


def store(
    publisher: Publisher, episode: Episode, head: Part, known: Part | None, output: Output
) -> None:
    """Queue the rows of an episode that the target lacks, in parts of bounded size."""
    try:
        columns = publisher.admit(describe(episode))
    except SchemaError as error:
        raise SchemaError(str(error).replace("The new episode", episode.label)) from None
    stored = Stored(
        head.id, head.created, head.seed, head.group, head.environment, 0, head.revision
    )
    if known is not None and known.revision == head.revision and known.stop < head.stop:
        stored = stored._replace(rows=known.stop, total_reward=known.total_reward)
    reading = frames.FrameReading(episode, output.codecs, publisher.options.pool)
    step = reading.part_rows(output.part_bytes)
    is_cast = any(note.startswith("reward was cast") for note in episode.notes)
    for low in range(stored.rows, head.stop, step):
        high = min(low + step, head.stop)
        arrays: dict[str, Any] = reading.read(low, high)
        ending = (head.terminated, head.truncated) if head.last and high == head.stop else None
        part, stored = stored.add(arrays["reward"], head.metadata, ending)
        if high == head.stop and episode.stored is not None and not is_cast:
            part = part._replace(total_reward=head.total_reward)  # A sum in parts rounds otherwise.
        publisher.check()
        publisher.submit(Chunk(columns, arrays, [part]))
        del arrays


def _record(episode: Episode, first: int, environment: Environment | None, identify: bool) -> Part:
    """Its total reward is summed only as its rows are stored."""
    created = episode.creation_time(first)
    return Part(
        *(episode.id if identify else "", created, 0, episode.steps + 1, True, 0, math.nan),
        *(*episode.ending, episode.seed, episode.group, as_metadata(episode.metadata), environment),
    )


def _adds_to(known: Part, head: Part, episode: Episode) -> bool:
    """Whether `head` has more of an episode than is known. Two different ones are an error."""
    same = (known.created, known.seed, known.group) == (head.created, head.seed, head.group)
    if known.last and head.last and known.revision == head.revision:
        same &= (known.stop, known.terminated, known.truncated, known.metadata) == (
            *(head.stop, head.terminated, head.truncated, head.metadata),
        )
        if episode.stored is not None and known.total_reward == known.total_reward:
            same &= bool(np.isclose(known.total_reward, head.total_reward, 1e-3, 1e-6))
    if not same or (known.last and head.stop > known.stop):
        raise ConversionError(
            f"{episode.label} has the id of an episode in the target or an earlier source, but "
            "another record. An id names one episode: leave one of the two out."
        )
    return (head.revision, head.last, head.stop) > (known.revision, known.last, known.stop)
