"""Our own formats, and the plain npz episodes of the PlaNet family, which open as version 0."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import NamedTuple

from collector._types import Array, JsonObject, PathOrUrl, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import IndexView, StoredEpisode
from collector.dataset.saved import saved_view_of
from collector.dataset.splitting import is_side
from collector.errors import NotFoundError, UsageError
from collector.exchange import rewritten
from collector.formats.containers.arrays import OpenFiles, left_out
from collector.formats.containers.lazy import Lazy, LazyColumn, blocks
from collector.formats.containers.npz import open_npz
from collector.formats.containers.path import SourcePath
from collector.formats.opening import RewrittenShardError
from collector.formats.registry import format_of
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.index import Index
from collector.index.listing import FolderSource, find_sources, other_contents
from collector.schema.columns import FLAGS, Column, is_action
from collector.schema.records import sum_rewards, to_datetime
from collector.schema.values import as_json
from collector.sources import in_place
from collector.sources.align import SHIFTS
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source
from collector.sources.table.mapping import ROLES
from collector.storage.cache import DEFAULT_CACHE_BYTES, BlockCache, stream_cache
from collector.storage.folder import Folder
from collector.storage.locate import locate

FAMILY = ("planet", "dreamer_v1", "dreamer_v2", "dreamerv3_torch", "drqv2", "crafter")
_OF_TABLES = {*ROLES["episode"], *ROLES["done"], *ROLES["terminated"], *ROLES["truncated"]}
_OF_TABLES -= {"is_last", "is_terminal"}


def writer_of(names: Collection[str], reward_axes: int) -> str:
    """Which program of the family wrote an episode with these members."""
    if "done" in names and any(name.startswith("achievement_") for name in names):
        return "crafter"
    if "is_first" in names:
        return "dreamerv3_torch" if "discount" in names else "dreamer_v2"
    if reward_axes == 2:
        return "drqv2"
    return "dreamer_v1" if "discount" in names else "planet"


class _Opened(NamedTuple):
    """A source whose `shards` are open already, some of them through their stock reader."""

    folder: Folder
    name: str | None
    shards: Mapping[str, Shard]

    def __str__(self) -> str:
        return str(FolderSource(self.folder, self.name))

    def __reduce__(self) -> tuple[type, tuple[Folder, str | None]]:
        return FolderSource, (self.folder, self.name)

    def scan(self, known: Mapping[str, Shard], names: Sequence[str] | None = None) -> Scan:
        return FolderSource(self.folder, self.name, options=None).scan({**self.shards, **known})


class Native(Source):
    """The episodes that a dataset had when this was made, each with its id and whole record."""

    def __init__(self, data: Dataset, format: str | None = None, *, videos: bool = True) -> None:
        """`videos` concerns those of another library's dataset."""
        view = view_of(data)
        if missing := view.catalog.homes.missing_sidecar():
            raise NotFoundError(missing)
        index = view.index
        kinds = {shard.format.name if shard.version else "version 0" for shard in index.shards()}
        super().__init__(view.where, format or ", ".join(sorted(kinds)) or "empty", SHIFTS["into"])
        self._data, self.ids = data, index.ids.tolist()
        self.count = len(self.ids)
        self._files: OpenFiles | None = None
        self.uses: tuple[str, ...] = ("videos", "partial") if view.catalog.homes.foreign else ()
        self._without_videos = bool(self.uses) and not videos
        self._dropped = _videos_of(index) if self._without_videos else []
        self.notes += left_out(self._dropped, "videos, as asked")
        schema = data.schema
        has_actions = any(c.role == "action" for shard in index.shards()[:1] for c in shard.columns)
        if len(index) and ("reward" not in schema or has_actions > any(map(is_action, schema))):
            raise UsageError(
                f"{self.name} was opened without its action or reward, or with other names for "
                "them. Open it with both, and choose among the others with convert's own columns=."
            )
        self.observation_space, self.action_space = schema.observation_space, schema.action_space
        self.env_spec, self.card = schema.env_spec, view.card()
        if format in ("dreamer_v1", "dreamerv3_torch", "dreamer_v2"):
            lengths = set(index.rows.tolist())
            if len(index) > 1 and len(lengths) == 1 and all(index.field("terminated")):
                self.notes.append(
                    f"Every episode is marked as terminated after {lengths.pop() - 1} steps, and "
                    "is kept so. Dreamer marks a gym time limit in the same way."
                )

    @property
    def view(self) -> IndexView:
        return view_of(self._data)

    @property
    def is_filtered(self) -> bool:
        """Whether its folders have episodes that it leaves out on purpose."""
        catalog = self.view.catalog
        chosen = any(source.name for source in catalog.sources)
        chosen |= self.view.is_fixed or not catalog.is_root
        return bool(self.view.predicates or catalog.options.layers or chosen)

    @property
    def changes_values(self) -> bool:
        if not self.view.catalog.is_root:
            return True
        options = self.view.catalog.options
        changed = options.changes and options.changes._replace(roles={})
        recoded = self.view.index.additions.recoded
        chosen = options.only is not None or self._without_videos
        return bool(options.layers or chosen or recoded or any(changed or ()))

    def selection(self) -> JsonObject:
        """How the Dataset differs from its folders, for the target's card."""
        catalog, options = self.view.catalog, self.view.catalog.options
        found: JsonObject = {"layers": options.layers, "columns": options.only}
        found |= options.changes._asdict() if options.changes else {}
        if self.view.predicates or self.view.is_fixed or not catalog.is_root:
            is_split = all(map(is_side, self.view.predicates)) and catalog.is_root
            kind = "side" if is_split and not self.view.is_fixed else "filter"
            count = sum(len(root.index) for root in catalog.roots())
            what = "clips of" if self.view.index.additions.clipped else "of"
            found[kind] = f"{len(self.ids):,} {what} {count:,} episodes"
        if saved := saved_view_of(self.view):
            found["view"] = {"name": saved.name, "fingerprint": saved.fingerprint}
        return dict(as_json("The selection", {key: value for key, value in found.items() if value}))

    @classmethod
    def open(
        cls,
        shards: FolderSource,
        folder: SourcePath,
        options: Options,
        format: str | None,
        *,
        force: bool,
    ) -> "Native":
        """Open a folder or shard, taking what another tool rewrote through its stock reader."""
        found = shards.scan({})
        files = OpenFiles(rewritten.open_stock)
        names = [n for n, error in found.failures.items() if isinstance(error, RewrittenShardError)]
        names += [n for n, shard in found.shards.items() if rewritten.is_edited(shard, force=force)]
        like = {c.name: c for n, s in found.shards.items() if n not in names for c in s.columns}
        notes: list[str] = []
        with closing(files):
            stock = {
                name: rewritten.StockShard(shards.folder, folder / name, files, like, notes)
                for name in sorted(names)
            }
        known = found.shards | found.replaced | stock
        every = dict.fromkeys(c.name for shard in known.values() for c in shard.columns)
        only = tuple(name for name in every if options.wants(name) or name in FLAGS)
        chosen = CatalogOptions(only=None if options.columns is None else only)
        view = IndexView(Catalog([_Opened(shards.folder, shards.name, known)], chosen))
        view.refresh()
        source = cls(Dataset(view), format)
        source.name = str(folder / shards.name if shards.name else folder)
        source.unselected = [name for name in every if name not in only]
        source.notes += notes + left_out(source.unselected, "not selected")
        if stock:
            source.count, source._files = None, files
            source.notes.append(
                f"Another tool rewrote {', '.join([*stock][:3])}{', ...' * (len(stock) > 3)}: "
                "read with the stock reader, without our checksums."
            )
        return source

    @classmethod
    def with_additions(
        cls,
        path: PathOrUrl,
        source_format: str | None,
        options: Options,
        layers: tuple[str, ...],
        sidecar: PathOrUrl | None,
        storage_options: StorageOptions,
    ) -> "Native":
        """Open a folder or shard with these layers and this sidecar, as a Dataset would."""
        (named,) = find_sources(path, storage_options)
        stated = {
            name: getattr(options, name) for name in in_place.OPTIONS if getattr(options, name)
        }
        stated |= {"source_format": source_format} if source_format else {}
        named = named._replace(
            columns=options.columns, options=stated | {"videos": options.videos}, warns=False
        )
        beside = None if sidecar is None else locate(sidecar, storage_options)
        chosen = CatalogOptions(cache_bytes=DEFAULT_CACHE_BYTES, layers=layers, sidecar=beside)
        view = IndexView(Catalog([named], chosen))
        view.refresh()
        source, homes = cls(Dataset(view), videos=options.videos), view.catalog.homes
        if homes.foreign:  # Its importer refuses a partial download, and names what is left out.
            place = SourcePath.to_read(path, storage_options)
            for plain in in_place.open_sources(place, source_format, options):
                source.uses += plain.uses
                source.notes += [note for note in plain.notes if note.startswith("Not carried")]
        elif not view.catalog.index.stored.shards and (
            held := other_contents(named.folder, homes.of_source(0).names)
        ):
            raise UsageError(f"{held} Do that without --sidecar and --layer (sidecar=, layers=).")
        return source

    def close(self) -> None:
        if self._files is not None:
            self._files.close()

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        view = view_of(self._data)
        columns = [
            column for column in view.columns() if column.name not in (*FLAGS, *self._dropped)
        ]
        optional = frozenset(column.name for column in columns if column.optional)
        environment = lru_cache(16)(view.environment)
        positions, index = range(len(self.ids))[start:stop], view.catalog.index
        places = index.find(self.ids[start:stop]).tolist()
        with stream_cache() as cache:
            for position, place in zip(positions, places, strict=True):
                label = f"{self.name}, episode {self.ids[position]}"
                if place < 0:
                    raise NotFoundError(f"{label} was deleted meanwhile. Convert again to go on.")
                stored = StoredEpisode(view.catalog, index, place)
                found = {column.name: _rows(stored, column, cache) for column in columns}
                part = stored.part
                if any(isinstance(s.shard, rewritten.StockShard) for s in index.shard_runs(place)):
                    total = sum(sum_rewards(block) for _, block in blocks(found["reward"]))
                    part = part._replace(total_reward=total)
                encoded = {
                    c.name: readers[0].format.codec
                    for c in columns
                    if (readers := stored.frames(c))
                }
                part = part._replace(environment=environment(part.environment))
                metadata = index.stored_part(place).metadata
                clipped = index.additions.clipped
                is_clip = clipped is not None and not clipped.cuts.is_whole[index.table.part[place]]
                if clipped is not None and is_clip:  # Such a tag counts the whole episode's rows.
                    metadata = {k: v for k, v in metadata.items() if k not in clipped.cuts.tags}
                    part = part._replace(metadata=metadata)
                episode = Episode(
                    *(found, position, label, (part.terminated, part.truncated), []),
                    *(part.metadata, part.seed, part.group, to_datetime(part.created)),
                    optional=optional,
                    stored=part._replace(metadata=metadata),
                    encoded=encoded,
                )
                if index.lazy and index.shard(place).parts.lazy:
                    episode.unhashed = frozenset(encoded)
                    episode.former = partial(_former_id, index, place)
                yield episode
                if not index.shard(place).version:  # Its members are decoded whole, and only once.
                    cache.clear()


def _videos_of(index: Index) -> list[str]:
    kinds = {id(shard.columns): shard for shard in index.shards() if shard.parts.lazy}.values()
    return sorted(
        {column.name for shard in kinds for column in shard.columns if shard.frames(column.name)}
    )


def _former_id(index: Index, place: int) -> str:
    return str(index.shard(place).parts.field("former_id")[index.table.part[place]])


def _rows(episode: StoredEpisode, column: Column, cache: BlockCache) -> LazyColumn:
    plain = not episode.index.shard(episode.position).version

    def read(start: int, stop: int) -> Array:
        whole = plain and stop - start == episode.rows
        return episode.read([column], start, stop, None if whole else cache)[column.name]

    packets = partial(episode.packets, column) if episode.frames(column) else None
    rows = Lazy((episode.rows, *column.shape), column.dtype, read, packets)
    rows.meaning = column.meaning
    return rows


def _open(name: str, path: SourcePath, options: Options) -> Source:
    folder, file = (path.parent, path.name) if path.is_file() else (path, None)
    shards, format = (
        FolderSource(folder.folder, file, options=None),
        name if name in FAMILY else None,
    )
    return Native.open(shards, folder, options, format, force=name == "rewritten")


def _is_ours(probe: Probe) -> bool:
    """True for an empty folder, for our shards, and for those that another tool rewrote."""
    file, container = probe.file, probe.container
    if file is None:
        return not probe.path.files() and not probe.path.folders()
    if container == "shard" or (
        container == "npz" and isinstance(probe.shard, RewrittenShardError)
    ):
        return True
    if container not in ("hdf5", "parquet") or not format_of(file.name):
        return False
    with rewritten.open_stock(file) as arrays:
        indexed = container == "hdf5" or {"episode_id", "step"} <= arrays.names()
        return indexed and rewritten.looks_ours(arrays)


def _is_written_by(writer: str, probe: Probe) -> bool:
    file, names = probe.file, probe.names
    if file is None or probe.container != "npz" or not format_of(file.name):
        return False
    with open_npz(file) as arrays:
        reward = arrays.columns.get("reward")
    if reward is None or "action" not in names or writer_of(names, len(reward.shape)) != writer:
        return False
    # A first action and reward of zero may be chance, so a table's columns weigh more.
    tabular = names & _OF_TABLES or any(name.startswith("next_") for name in names)
    return not (tabular and writer == "planet")


IMPORTERS = (
    Importer("collector", _is_ours, partial(_open, "collector")),
    Importer("rewritten", lambda probe: False, partial(_open, "rewritten")),
    *(
        Importer(
            name,
            partial(_is_written_by, name),
            partial(_open, name),
            table_like=True,
        )
        for name in FAMILY
    ),
)
