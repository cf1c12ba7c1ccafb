"""What `verify` finds wrong with a LeRobot dataset. It reads every row, and decodes every frame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from collector import _args
from collector._types import Progress
from collector.errors import CollectorError, ConversionError, MissingDependencyError
from collector.formats.containers.lazy import blocks
from collector.formats.scan import Findings, Mapper
from collector.schema.columns import row_ranges
from collector.sources.lerobot import cameras, steps
from collector.sources.lerobot.files import Files, index_file
from collector.sources.lerobot.meta import Meta
from collector.sources.lerobot.shards import InPlaceShard
from collector.storage.pool import concurrently

_MOST_TASKS = 64
_READ_BYTES = 2**24


class _Finding(NamedTuple):
    """Findings of one `kind` are shown once, and counted. They leave an episode readable."""

    episode: int
    path: str
    message: str
    kind: str | None = None


class Doctor(NamedTuple):
    meta: Meta
    files: Files
    shards: Sequence[InPlaceShard]

    def check(self, apply: Mapper, progress: Progress | None) -> Findings:
        step = len(self.shards) // _MOST_TASKS + 1
        tasks = [self.shards[at : at + step] for at in range(0, len(self.shards), step)]
        found: list[_Finding] = []
        for done, findings in enumerate(apply(_check_shards, tasks), 1):
            found += findings
            if progress is not None:
                progress(min(done * step, len(self.shards)), len(self.shards))
        problems = list(self._of_metadata())
        counts, seen = Counter(finding.kind or finding.message for finding in found), set()
        for _, path, message, kind in found:
            if (key := kind or message) not in seen:
                seen.add(key)
                more = f" This concerns {counts[key]:,} episodes." if counts[key] > 1 else ""
                problems.append((path, message + more))
        unreadable = {finding.episode for finding in found if finding.kind is None}
        sound = [e for shard in self.shards for e in shard.listed if e.number not in unreadable]
        return Findings(problems, len(sound), sum(episode.rows for episode in sound))

    def _of_metadata(self) -> Iterator[tuple[str, str]]:
        meta, described = self.meta, self.meta.folder / "meta/info.json"
        if missing := self.files.missing():
            lacking = _args.counted(sum(map(self.files.lacks, meta.listed)), "episode")
            yield meta.folder.path, f"{missing[0]} Download the rest, or {lacking} cannot be read."
        for key, why in self.files.absent.items():
            advice = "Download its videos, or remove it from the features."
            yield described.path, f"{described} declares the camera {key}, but {why}. {advice}"
        numbers = Counter(episode.number for episode in meta.listed)
        if twice := [number for number, count in numbers.items() if count > 1]:
            message = (
                f"{meta.folder}/meta lists episode {twice[0]} twice. Remove one of the entries."
            )
            yield meta.folder.path, message
        totals = {"episodes": len(meta.listed), "frames": sum(e.rows for e in meta.listed)}
        for what, listed in totals.items():
            if (stated := meta.info.get(f"total_{what}", listed)) != listed:
                message = f"{described} has total_{what} {stated}, but {listed} are listed"
                yield described.path, f"{message}. Download all of meta, or correct the number."
        strays = concurrently([meta.folder.folder], self._stray_rows, self._owners())
        yield from filter(None, strays)

    def _owners(self) -> list[tuple[str, int]]:
        """Each data file, with the number of rows that listed episodes have in it."""
        owned: Counter[str] = Counter()
        for listed in self.meta.listed:
            owned[self.files.path_of(self.files.file_of(listed))] += listed.rows
        return [(path, owned[path]) for path in self.files.data_paths()]

    def _stray_rows(self, owner: tuple[str, int]) -> tuple[str, str] | None:
        file, owned = self.files[owner[0]], owner[1]
        try:
            extra = index_file(file).groups[-1] - owned
        except ConversionError as error:  # If it has episodes, their check reports it.
            return None if owned else (file.path, str(error))
        message = (
            f"{file} has {_args.counted(extra, 'row')} of no episode that the metadata lists. They "
            "are never read: list their episodes, or remove them."
        )
        return (file.path, message) if extra > 0 else None


def _check_shards(shards: Sequence[InPlaceShard]) -> list[_Finding]:
    found: list[_Finding] = []
    for shard in shards:
        for episode, listed in enumerate(shard.listed):
            file = shard.file
            try:
                found += _check_rows(shard, episode)
                for key in shard.common.cameras:
                    file = shard.common.files[listed.clips[key].path]
                    _check_video(shard, episode, key)
            except MissingDependencyError:
                raise
            except CollectorError as error:
                found.append(_Finding(listed.number, file.path, str(error)))
    return found


def _check_rows(shard: InPlaceShard, episode: int) -> Iterator[_Finding]:
    common, number = shard.common, shard.listed[episode].number
    meta, file = common.meta, shard.file

    def finding(kind: str, message: str) -> _Finding:
        return _Finding(number, file.path, f"{file}, episode {number}: {message}", kind)

    first, end = shard.starts[episode : episode + 2]
    for column in shard.columns:
        if column.name not in common.cameras:
            finite = True
            for rows in row_ranges(first, end, [column], _READ_BYTES):
                values = shard.read_rows(column, np.arange(*rows))
                finite &= values.dtype.kind != "f" or bool(np.isfinite(values).all())
            if not finite and not column.optional:
                message = f"{column.name!r} holds NaN or infinity. Leave the episode out."
                yield finding(f"finite {column.name}", message)
    times = shard.timestamps(episode)
    if cameras.drifts(times, meta.fps):
        gap = np.abs(times - np.arange(len(times)) / meta.fps).max()
        advice = "LeRobot's own reader finds frames by it. Set it to frame_index / fps."
        message = f"timestamp drifts up to {gap:.3f} s from frame_index / {meta.fps:g}. {advice}"
        yield finding("drift", message)
    if unknown := steps.unknown_tasks(meta, shard.found(episode)):
        yield finding("task", f"meta/tasks has no text for task_index {unknown[0]}. Add it there.")


def _check_video(shard: InPlaceShard, episode: int, key: str) -> None:
    common, listed = shard.common, shard.listed[episode]
    video = common.video(listed.clips[key].path, key)
    times = shard.timestamps(episode)
    frames = cameras.frames_of_rows(video, listed, key, common.meta.fps, lambda: times)
    for _ in blocks(common.cameras[key].rows(video, np.asarray(frames))):
        pass
