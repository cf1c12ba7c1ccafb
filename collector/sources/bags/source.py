"""Bags as a source. Each is an episode, or several if it has gaps."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from collector.errors import ConversionError, SchemaError, UsageError
from collector.formats.containers.path import SourcePath
from collector.formats.containers.spool import Spool
from collector.schema.records import CUT_SHORT, MAX_CREATED, UNKNOWN, to_datetime
from collector.sources.bags import listing
from collector.sources.bags.files import SUFFIXES
from collector.sources.bags.reading import Bag
from collector.sources.importer import Importer, Probe
from collector.sources.sensors.settings import Settings
from collector.sources.source import Episode, Episodes, Options, Source, describe
from collector.sources.table.mapping import patterns

_SHIFT = "resampled; a row has the last command that came before it"
#: The sensors of so many bags are listed in the report.
_REPORTED_BAGS = 3


class Bags(Source):
    uses = ("mapping", "fps", "rules", "max_age", "max_lengths", "clock")
    random_access = False

    def __init__(self, path: SourcePath, options: Options) -> None:
        super().__init__(path, "bag", _SHIFT)
        if not (bags := _bags(path)):
            raise ConversionError(f"{path} holds no file that ends in {', '.join(SUFFIXES)}.")
        if options.alignment:
            raise UsageError("The stamps of a bag say how its rows line up. Leave out alignment.")
        if not options.mapping or options.fps is None:
            raise ConversionError(
                f"{path} is a bag. Say which topic gives which column with --map (mapping=), and "
                f"the rows a second with --fps (fps=). {listing.described(bags[0][1])}"
            )
        self._bags, self._clock = bags, options.clock
        self._mapping = {column: patterns(texts) for column, texts in options.mapping.items()}
        stated = options.fps, options.rules, options.max_age, options.max_lengths
        self._settings = Settings.checked(*stated)
        for name, argument in self._settings.named.items():
            if name not in self._mapping:
                raise UsageError(f"{argument} names {name!r}, which mapping does not.")
        #: The type of each column in the first bag, and the names of its elements.
        self._first: dict[str, tuple[str, list[str] | None]] = {}
        self.card = {"fps": self._settings.fps}

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        """A bag that cannot be read raises only after the others have been given."""
        position, errors = 0, list[str]()
        for number, (place, files) in enumerate(self._bags):
            with closing(Spool()) as spool:
                try:
                    episodes = self._read(place, files, spool, position, number < _REPORTED_BAGS)
                except (ConversionError, SchemaError, UsageError) as error:
                    named = isinstance(error, ConversionError)
                    errors.append(str(error) if named else f"{place}: {error}")
                    if isinstance(error, UsageError) and not position:
                        raise ConversionError(errors[-1]) from error
                    continue
                position += len(episodes)
                yield from episodes
        if errors:
            more = f" {len(errors) - 1:,} more bags cannot be read." * (len(errors) > 1)
            rest = " The other bags are stored. Move it away, and convert again to finish."
            raise ConversionError(errors[0] + more + rest * bool(position))

    def _read(
        self,
        place: SourcePath,
        files: Sequence[SourcePath],
        spool: Spool,
        position: int,
        is_reported: bool,
    ) -> list[Episode]:
        bag = Bag(files, self._mapping, self._settings, self._clock, spool)
        episodes: list[Episode] = []
        for columns, rows in bag.episodes():
            created = to_datetime(min(int(rows.times[0]) // 1000, MAX_CREATED))
            ending = CUT_SHORT if rows.end == "gap" else UNKNOWN
            episode = Episode(
                columns, position + len(episodes), str(place), ending, created=created
            )
            episode.metadata, episode.keeps_packets = {"file": place.name}, True
            episodes.append(episode)
        self._check_like_first(bag, episodes[0])
        if len(episodes) > 1:  # They stay on one side of a split.
            group = episodes[0].find_group()
            for episode in episodes:
                episode.group = group
        # The first bag decides how many values a row has room for.
        widths = {s.column: s.width for s in bag.sensors() if s.width}
        self._settings = replace(self._settings, max_lengths=widths)
        reports = [f"{s.label}: {s.report()}." for s in bag.sensors()] if is_reported else []
        self.notes += [f"{place.name}: {note}" for note in (*reports, *bag.notes)]
        return episodes

    def _check_like_first(self, bag: Bag, episode: Episode) -> None:
        columns = {c.name: (str(c), bag.names.get(c.name)) for c in describe(episode)}
        first = self._first = self._first or columns
        for name, found in columns.items():
            if found != first[name]:
                shown = [" ".join([kind, *(names or ())]) for kind, names in (found, first[name])]
                raise SchemaError(f"{name!r} is {shown[0]}, but in the first bag {shown[1]}.")
        if bag.names:
            self.card["names"] = bag.names


def _own_files(folder: SourcePath) -> list[SourcePath]:
    return [file for file in folder.files() if file.suffix in SUFFIXES]


def _is_one_bag(folder: SourcePath) -> bool:
    """ROS 2 records into a folder, and may split a bag into several files there."""
    return (folder / "metadata.yaml").is_file()


def _bags(path: SourcePath) -> list[tuple[SourcePath, list[SourcePath]]]:
    """Each bag's place and files."""
    if path.is_file():
        return [(path, [path])]
    files = _own_files(path)
    if packed := [file for file in path.files() if file.suffix == ".zstd"]:
        raise ConversionError(f"{packed[0]} is compressed as a whole. Unpack it with `zstd -d`.")
    if _is_one_bag(path):
        return [(path, files)] * bool(files)
    folders = [(folder, _own_files(folder)) for folder in path.folders()]
    return [(file, [file]) for file in files] + [entry for entry in folders if entry[1]]


def _detect(probe: Probe) -> bool:
    path = probe.path
    if not probe.is_folder:
        return path.suffix in SUFFIXES
    if probe.file is not None:
        return False
    is_packed = _is_one_bag(path) and any(file.suffix == ".zstd" for file in path.files())
    return bool(is_packed or _own_files(path) or any(map(_is_one_bag, path.folders()[:8])))


IMPORTERS = (Importer("bag", _detect, Bags, ("mcap", "rosbag", "ros"), loose_files=True),)
