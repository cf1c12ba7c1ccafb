"""split: copies a dataset into a training and a test folder."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from collector._args import counted
from collector._types import JsonObject, PathOrUrl, Progress, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import ConversionError, UsageError
from collector.exchange.convert import convert
from collector.exchange.destination import held_names, identity, refuse_overlap, stored_index
from collector.exchange.report import ConversionReport
from collector.formats.containers.path import SourcePath
from collector.formats.registry import FORMATS
from collector.index import marker
from collector.index.additions.card import read_card, update_card
from collector.index.listing import Sources
from collector.storage.folder import Folder
from collector.write.admission import default_format


class SplitReport(NamedTuple):
    train: ConversionReport
    test: ConversionReport

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: {counted(side.episodes, 'episode')} and {counted(side.steps, 'step')}"
            + f" {'would go' if side.dry_run else 'are'} in {side.target}"
            for name, side in zip(("Train", "Test"), self, strict=True)
        )


def split(
    source: Sources | Dataset,
    train: PathOrUrl,
    test: PathOrUrl,
    fraction: float | None = None,
    *,
    count: int | None = None,
    by: str | None = None,
    seed: int = 0,
    layers: Iterable[str] = (),
    sidecar: PathOrUrl | None = None,
    format: str | None = None,
    compression: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> SplitReport:
    """Copy about `fraction` or exactly `count` episodes to `test`, and the others to `train`.

    The sides are those of `Dataset.split`, and the source stays as it is. The same call again
    resumes, or adds what the source has gained; a folder that holds anything else is refused.
    `format` is by default the source's, but on the Hub Parquet in place of npz.
    `layers` and `sidecar` are as for `convert`. A side that
    has a card says there, under "split", how it was made.
    """
    if not isinstance(source, Dataset):
        data = Dataset(source, layers=layers, sidecar=sidecar, storage_options=storage_options)
    elif layers or sidecar is not None:
        raise UsageError("layers and sidecar apply to paths. Give them to a Dataset itself.")
    else:
        data = source
    sides = data.split(fraction, seed, count=count, by=by)
    how: JsonObject = {"fraction": float(fraction or 0)} if count is None else {"count": int(count)}
    how |= {"seed": int(seed)} | ({} if by is None else {"by": by})
    places = [SourcePath.of(target, storage_options) for target in (train, test)]
    if identity(places[0].folder) == identity(places[1].folder):
        raise ConversionError(f"Both sides would go to {places[0]}. Give each its own folder.")
    for place in places:
        refuse_overlap(place, view_of(data).catalog.sources)
    appends = [_continues(place.folder, side) for place, side in zip(places, sides, strict=True)]
    index = view_of(data).index
    formats = Counter(index.shard(episode).format.name for episode in range(len(index)))
    usual = max(formats, key=formats.__getitem__, default="npz")
    if usual == "npz":
        usual = default_format(places[0].folder).name
    format = format or (usual if usual in FORMATS else "parquet")

    def copy(index: int) -> ConversionReport:
        def advance(done: int, total: int | None) -> None:
            if progress is not None:
                progress(done + index * len(sides[0]), len(data))

        report = convert(
            sides[index],
            (train, test)[index],
            format,
            append=appends[index],
            compression=compression,
            dry_run=dry_run,
            progress=advance,
            storage_options=storage_options,
        )
        if len(sides[index]) and not dry_run and read_card(places[index].folder):
            update_card(places[index].folder, {"split": {"side": SplitReport._fields[index]} | how})
        return report

    return SplitReport(copy(0), copy(1))


def _continues(folder: Folder, side: Dataset) -> bool:
    """Whether the side is to be added to a folder that has some of it. Raises if it has others."""
    if not held_names(folder):
        return False
    job, stored = marker.read_marker(folder), stored_index(folder).ids.tolist()
    if (view_of(side).index.find(stored) < 0).any() or (job is None and not stored):
        raise ConversionError(
            f"{folder.path} holds something other than this side of this split, which could mix "
            "training and test episodes. Choose an empty folder."
        )
    return True if job is None else bool(job.get("append"))
