"""The folders that hold a dataset's additions: each source's own, and a sidecar."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from collector._types import JsonObject
from collector.errors import CorruptShardError, StorageError
from collector.formats.scan import Scan
from collector.index.additions import card
from collector.index.additions.files import ADDED, CARD, LAYERS, ROSTERS, TAGS, layer_names
from collector.index.additions.rosters import Rosters, read_rosters
from collector.index.additions.tag_files import TagFiles
from collector.index.listing import ShardSource
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder

#: Called with a file, and with what is wrong with it or else None.
Report = Callable[[str, CorruptShardError | None], None]


class Home:
    """One folder's additions, as of the last refresh."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.tag_files = folder, TagFiles(folder)
        self.card: JsonObject = {}
        self.rosters: Rosters = {}
        #: The names in the folder, or at least those of the additions.
        self.names: Collection[str] = ()

    def refresh(self, names: Collection[str] | None, report: Report) -> None:
        """Asks a server for nothing more where `names`, a listing, shows no addition."""
        self.names = self._look() if names is None else names
        if TAGS in self.names or self.tag_files.changes:
            before = self.tag_files.failures
            self.tag_files.refresh()
            for name in before.keys() | self.tag_files.failures.keys():
                report(self.folder.where(f"{TAGS}/{name}"), self.tag_files.failures.get(name))
        try:
            self.rosters = read_rosters(self.folder) if ROSTERS in self.names else {}
        except CorruptShardError as error:
            report(self.folder.where(ROSTERS), error)
        try:
            self.card = card.read_card(self.folder) if CARD in self.names else {}
        except CorruptShardError as error:
            return report(self.folder.where(CARD), error)
        report(self.folder.where(CARD), None)

    def _look(self) -> set[str]:
        """Without listing what may be very many shards."""
        found = set()
        with contextlib.suppress(StorageError):  # A server may give one shard, and nothing else.
            found |= {CARD} if self.folder.is_file(CARD) else set()
            found |= {name for name in (TAGS, LAYERS) if self.folder.child(name).names_if_any()}
        return found

    def layer_names(self) -> list[str]:
        return layer_names(self.folder) if LAYERS in self.names else []


class Homes:
    """A sidecar adds to what each source's own folder holds, and hides none of it."""

    def __init__(self, sources: Sequence[ShardSource], sidecar: Folder | None) -> None:
        self._sources = sources
        self._by_folder: dict[str, Home] = {}
        self.sidecar = None if sidecar is None else self._of(sidecar)
        #: For each source that is another library's dataset, what its own files say of it.
        self.foreign: dict[int, JsonObject] = {}

    def _of(self, folder: Folder) -> Home:
        return self._by_folder.setdefault(folder.identity, Home(folder))

    def of_source(self, number: int) -> Home:
        return self._of(self._sources[number].folder)

    def all(self) -> list[Home]:
        """Each folder once, and the sidecar last."""
        homes = [self.of_source(number) for number in range(len(self._sources))]
        return list(dict.fromkeys([*homes, *filter(None, [self.sidecar])]))

    def refresh(self, scans: Sequence[Scan], report: Report) -> None:
        self.foreign = {n: dict(scan.card) for n, scan in enumerate(scans) if scan.card is not None}
        whole = (number for number, source in enumerate(self._sources) if not source.name)
        listings = {self.of_source(number): scans[number].names for number in whole}
        if self.sidecar is not None and self.sidecar not in listings:
            listings[self.sidecar] = set(self.sidecar.folder.names_if_any())
        for home in self.all():
            home.refresh(listings.get(home), report)

    def card_of(self, number: int) -> JsonObject:
        found = card.updated(self.foreign.get(number, {}), self.of_source(number).card)
        return found if self.sidecar is None else card.updated(found, self.sidecar.card)

    def state(self) -> list[object]:
        """Compares equal for as long as the tags and the cards stay the same."""
        return [self.foreign, *((h.tag_files.changes, h.card, h.rosters) for h in self.all())]

    def missing_sidecar(self) -> str | None:
        """What to say if the sidecar does not exist, or is a folder of something else."""
        if (home := self.sidecar) is None or not ADDED.isdisjoint(home.names):
            return None
        if not home.names and isinstance(home.folder, LocalFolder):
            with contextlib.suppress(StorageError):
                home.folder.names()
                return None
        return (
            f"The sidecar {home.folder.path} does not exist, or holds no tags, layers or card. "
            f"Check its spelling. If nothing was added yet, leave sidecar= (--sidecar) out."
        )
