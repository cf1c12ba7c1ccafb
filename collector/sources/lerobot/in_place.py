"""Opening a LeRobot dataset where it lies, as shards."""

from collections.abc import Iterator, Mapping
from typing import cast

from collector import _args
from collector.errors import CollectorError, ConversionError
from collector.formats.containers.path import SourcePath
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.sources.lerobot import steps
from collector.sources.lerobot.doctor import Doctor
from collector.sources.lerobot.files import DataFile, Files
from collector.sources.lerobot.meta import Meta, UnreadError, read_info
from collector.sources.lerobot.shards import Common, InPlaceShard, SharedParts
from collector.sources.shard import corrupt
from collector.sources.source import Options

#: A shard's light columns are read together. It ends with the first row group after so many rows.
_SHARD_ROWS = 2**13
#: The columns come from the first data file that opens, among so many.
_TRIED_FILES = 8
_MOST_ROWS = 2 * 10**7


def scan(
    folder: SourcePath, known: Mapping[str, Shard], columns: tuple[str, ...] | None, videos: bool
) -> Scan:
    """Episodes count as there if they have their rows, and the videos among `columns`."""
    parts = next((shard.parts for shard in known.values()), None)
    options = Options(videos=videos, columns=columns)
    try:
        # LeRobot rewrites videos as it adds episodes, and `info.json` with them.
        if not isinstance(parts, SharedParts) or _has_changed(parts.common.meta, folder):
            known = {}
        elif (before := parts.common.complete) and before.shards.keys() == known.keys():
            return before._replace(shards=dict(known))
        meta = Meta.for_reading(folder.watched(), options)
        files = Files(meta, options)
    except UnreadError:
        raise
    except ConversionError as error:
        return Scan(
            {}, {}, {"meta": corrupt(error, folder.folder.where("meta"))}, set(), frozenset(), {}
        )
    failures: dict[str, CollectorError] = {}
    groups = list(_groups(meta, files, failures))
    shards: list[InPlaceShard] = []
    for number, (path, _, positions) in enumerate(groups[:_TRIED_FILES]):
        try:
            common = Common(meta, files, options, positions[0])
        except ConversionError as error:
            failures.setdefault(path, corrupt(error, folder.folder.where(path)))
        else:
            if isinstance(parts, SharedParts):
                common.continue_from(parts.common)
                known = known if common.columns == parts.common.columns else {}
            shards = common.shards = [InPlaceShard(common, *group) for group in groups[number:]]
            break
    stored, missing = shards[0].common.stored if shards else None, files.missing()
    warning = " ".join(_left_out(meta, files, missing, stored.missed if stored else {})) or None
    found = {shard.name: known.get(shard.name, shard) for shard in shards}
    doctor = Doctor(meta, files, shards)
    card = steps.card_of(meta, stored.kept if stored else {})
    memos = shards[0].common.memos if shards else ()
    result = Scan(found, {}, failures, set(), frozenset(), card, warning, doctor.check, memos)
    if found and not (missing or files.absent or failures):
        cast(SharedParts, next(iter(found.values())).parts).common.complete = result
    return result


def _left_out(
    meta: Meta, files: Files, missing: tuple[str, bool] | None, features: Mapping[str, list[str]]
) -> Iterator[str]:
    if missing:
        lacking = _args.counted(sum(map(files.lacks, meta.listed)), "episode")
        advice = " Without its cameras in columns=, it needs no video." if missing[1] else ""
        yield (
            f"Leaving out {lacking} of {len(meta.listed):,}, since {meta.folder} was downloaded "
            f"only in part. {missing[0]}{advice}"
        )
    for key, why in files.absent.items():
        yield f"Leaving out the camera {key}, since {why}."
    for why, names in features.items():
        yield f"Leaving out features of {meta.folder} ({why}): {', '.join(names)}."


def _has_changed(meta: Meta, folder: SourcePath) -> bool:
    return meta.info != read_info(folder) or meta.folder.folder.has_changed()


def _groups(
    meta: Meta, files: Files, failures: dict[str, CollectorError]
) -> Iterator[tuple[str, DataFile | None, list[int]]]:
    """The data file and the episodes' positions of each shard."""
    by_file: dict[str, list[tuple[int, int, int]]] = {}
    for position, listed in enumerate(meta.listed):
        if not listed.rows or files.lacks(listed):
            continue
        try:
            if not 0 < listed.rows <= _MOST_ROWS:
                raise ConversionError(
                    f"{meta.folder}/meta gives episode {listed.number} the length {listed.rows:,}, "
                    f"but at most {_MOST_ROWS:,} rows are read in place. Correct it, or convert."
                )
            if meta.version == 2:
                yield listed.path, None, [position]
                continue
            data = files.data_file(listed)
            first, end = data.rows_of(listed)
            by_file.setdefault(files.path_of(data.file), []).append((first, end, position))
        except ConversionError as error:
            name = listed.path if listed.path in files.damaged else f"episode {listed.number}"
            failures[name] = corrupt(error, meta.folder.folder.where(name))
    for path, episodes in by_file.items():
        data = files.data_file(meta.listed[episodes[0][2]])
        boundaries, positions, rows = set(data.groups), [], 0
        for first, end, position in sorted(episodes):
            positions.append(position)
            rows += end - first
            if rows >= _SHARD_ROWS and end in boundaries:
                yield path, data, positions
                positions, rows = [], 0
        if positions:
            yield path, data, positions
