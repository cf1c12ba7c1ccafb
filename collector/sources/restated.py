"""A source that is read with the user's `alignment=` and `mapping=` in place of its importer's."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from collector.errors import ConversionError, UsageError
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    join,
    length,
    meant,
    squeezed,
    view,
)
from collector.schema.meaning import is_action
from collector.schema.records import CUT_SHORT, UNKNOWN, Ending
from collector.schema.values import holds_value
from collector.sources import align
from collector.sources.align import SHIFTS, Alignment, Steps
from collector.sources.flat import cut
from collector.sources.remapping import BOUNDARIES, ENDINGS, find, remapped
from collector.sources.source import Episode, EpisodeAt, Episodes, Options, Source, describe
from collector.sources.table.source import Table

_READ_ANEW = (
    "That release took --alignment and --map only for tables. If it read this source as one, "
    "--from table goes on in the same way."
)


class _Call(NamedTuple):
    """Of `align`: the importer's own alignment, the one that was used, and what it returned."""

    usual: str
    used: str
    columns: frozenset[str]


def restated(source: Source, options: Options) -> Source:
    """The source itself, if it applies all that the user states."""
    alignment = None if "alignment" in source.uses else options.alignment
    mapping = {
        part: value
        for part, value in (options.mapping or {}).items()
        if not {"mapping", f"mapping {part}"} & set(source.uses)
    }
    if alignment is None and not mapping:
        source.uses = (*source.uses, *["mapping"] * bool(options.mapping))
        return source
    return Restated(source, Options(alignment, mapping))


def refuse_beside_table(sources: Sequence[Source]) -> None:
    """A table needs these options, so they do not show that another source is to change too."""
    table = next((source for source in sources if isinstance(source, Table)), None)
    for source in sources:
        if table is not None and isinstance(source, Restated) and source.differs:
            raise UsageError(
                f"--alignment and --map (alignment=, mapping=) describe the table {table.name}, "
                f"but would also change how {source.name} is read, whose format is "
                f"{source.format}. Convert one, and then add the other with --append."
            )


class Restated(Source):
    """While the importer makes an episode, its call of `align` comes to `_align`."""

    def __init__(self, source: Source, stated: Options) -> None:
        super().__init__(
            source.name, source.format, SHIFTS.get(stated.alignment or "", source.shift)
        )
        # It stands for the source in all else, and shares its list of notes.
        vars(self).update({key: vars(source)[key] for key in vars(self).keys() - {"shift"}})
        self.uses = (*source.uses, "alignment", "mapping")
        self.may_lack_observations = source.may_lack_observations
        self.random_access = source.random_access
        self._source, self._alignment = source, stated.alignment
        self._mapping = dict(stated.mapping or {})
        self.differs = bool(self._mapping) or self.shift != source.shift
        if part := next((part for part in BOUNDARIES if part in self._mapping), None):
            raise UsageError(
                f"The {source.format} format says itself where the episodes of {source.name} begin "
                f"and end, so --map {part}= does not apply. Leave it out; or, if the file is a "
                "flat table, read it with --from table."
            )
        self._endings = {part: self._mapping.pop(part) for part in ENDINGS if part in self._mapping}
        if any(map(is_action, self._mapping)):
            self.action_space = None
        if any(not is_action(part) and part != "reward" for part in self._mapping):
            self.observation_space = None

    def close(self) -> None:
        self._source.close()

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with closing(self._source.episodes(start, stop)) as episodes, suppress(StopIteration):
            while True:
                yield self._made_by(episodes.__next__)

    @contextmanager
    def opened(self) -> Iterator[EpisodeAt | None]:
        with self._source.opened() as episode_at:
            yield episode_at and (lambda position: self._made_by(partial(episode_at, position)))

    def _made_by(self, make: Callable[[], Episode]) -> Episode:
        latest: _Call | None = None

        def override(steps: Steps, alignment: Alignment, where: str, notes: list[str]) -> Columns:
            nonlocal latest
            columns, latest = self._align(steps, alignment, where, notes)
            return columns

        token = align.OVERRIDE.set(override)
        try:
            episode = make()
        finally:
            align.OVERRIDE.reset(token)
        self.shift = SHIFTS.get(self._alignment or "", self._source.shift)
        episode = self._restated(episode, latest) if episode.steps else episode
        episode.read_anew = episode.read_anew or _READ_ANEW
        return episode

    def _align(
        self, steps: Steps, alignment: Alignment, where: str, notes: list[str]
    ) -> tuple[Columns, _Call]:
        if self._mapping:
            steps, sources = remapped(steps, self._mapping, where, notes)
            self._name_elements(sources, steps.names())
        usual = used = alignment if isinstance(alignment, str) else alignment(steps)
        if self._alignment is not None and self._alignment != usual:
            steps, used = _fitted(steps, usual, self._alignment, notes)
        columns = align.aligned(steps, used, where, notes)
        return columns, _Call(usual, used, frozenset(columns))

    def _name_elements(self, sources: dict[str, list[str]], columns: Collection[str]) -> None:
        """The card's names of a vector's elements follow the columns that it is made of."""
        if old := self._source.card.get("names"):
            made_of = {name: sources.get(name, [name]) for name in columns}
            names = {
                name: [element for part in parts for element in old[part]]
                for name, parts in made_of.items()
                if all(map(old.get, parts))
            }
            self.card = self._source.card | {"names": names}

    def _restated(self, episode: Episode, call: _Call | None) -> Episode:
        """A new episode if anything differs, so that no id that the source knows names it."""
        if call is None:
            columns, _ = self._align(self._steps_of(episode), "into", episode.label, episode.notes)
        elif call.usual == call.used and not (self._mapping or self._endings):
            return episode
        else:
            shift = (call.used == "into-no-reset") - (call.usual == "into-no-reset")
            columns = {
                name: rows if name in call.columns else _moved(rows, shift, episode.steps + 1)
                for name, rows in episode.columns.items()
            }
        changed = replace(episode, columns=columns, stored=None)
        changed.ending, changed.read_anew = self._ending(changed), episode.read_anew
        return changed

    def _steps_of(self, episode: Episode) -> Steps:
        """For an importer that does not call `align`, since its source has our rows."""
        if self._source.shift != SHIFTS["into"]:
            raise ConversionError(
                f"The importer {self.format} shifts the rows of {self.name} without calling "
                "collector.importers.align in episodes(), so --alignment and --map cannot change "
                "them. Leave them out."
            )
        steps = Steps({}, {}, episode.columns["reward"])
        for column in describe(episode):
            beside = steps.outcomes if column.meaning.step else steps.infos
            beside = steps.observations if column.role == "observation" else beside
            if column.name != "reward":
                beside = steps.actions if column.role == "action" else beside
                beside[column.name] = episode.columns[column.name]
        return steps

    def _ending(self, episode: Episode) -> Ending:
        flags = dict(zip(ENDINGS, episode.ending, strict=True))
        for part, value in self._endings.items():
            names = find(episode.columns, part, value, episode.label)
            flags[part] = any(_ends_set(episode, name, part) for name in names) if names else None
        terminated, truncated = flags.values()
        if terminated or truncated:
            return bool(terminated), bool(truncated)
        return UNKNOWN if None in flags.values() else CUT_SHORT


def _ends_set(episode: Episode, name: str, part: str) -> bool:
    """Whether a flag is set in the last row that the source has of it."""
    column, meaning = squeezed(episode.columns[name]), episode.meanings.get(name)
    if column.dtype.kind == "U" or column.shape[1:]:
        raise ConversionError(
            f"{episode.label}: {name!r} is taken as {part!r}, so it must hold one number or flag a "
            f"row. Name another with --map {part}=COLUMN."
        )
    row = episode.steps - (meaning is not None and meaning.lacks_last)
    return holds_value(column[row : row + 1])


def _fitted(steps: Steps, usual: str, stated: str, notes: list[str]) -> tuple[Steps, str]:
    """The steps and the alignment with which to read them as stated. Notes what has no place."""
    stepwise = [*steps.actions.values(), *([] if steps.reward is None else [steps.reward])]
    rows = min(map(length, stepwise), default=0)
    if usual == "from-final" and any(length(c) == rows + 1 for c in steps.observations.values()):
        if stated == "from":
            return steps, usual
        steps = cut(steps, 0, rows)
        notes.append(align.no_row_for_final(stated))
    notes += align.last_step_note(steps, stated)
    return steps, stated


def _moved(column: LazyColumn, shift: int, rows: int) -> LazyColumn:
    """A column that the importer added to those of `align` stays beside its observations."""
    meaning, end = column.meaning if isinstance(column, Lazy) else None, length(column)
    padded = join(view(column, 0, 1), column, view(column, end - 1, end))
    moved = view(padded, 1 - shift, 1 - shift + rows)
    return moved if meaning is None else meant(moved, meaning)
