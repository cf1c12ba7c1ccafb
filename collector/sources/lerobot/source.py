"""A LeRobot dataset as a source for `convert`."""

from contextlib import closing
from functools import partial

import numpy as np

from collector import _args
from collector.errors import ConversionError
from collector.formats.containers.arrays import OpenFiles, left_out
from collector.formats.containers.lazy import Columns, packets_of, views
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video
from collector.schema.columns import TASK
from collector.sources.align import SHIFTS
from collector.sources.frames import is_kept
from collector.sources.lerobot import steps
from collector.sources.lerobot.cameras import (
    BY_COUNT,
    BY_TIME,
    DRIFT,
    Camera,
    drifts,
    frames_of_rows,
)
from collector.sources.lerobot.features import Features
from collector.sources.lerobot.files import WITHOUT_VIDEOS, Files
from collector.sources.lerobot.ids import Ids
from collector.sources.lerobot.meta import Meta
from collector.sources.source import Episode, Episodes, Options, Source, without_steps


class LeRobot(Source):
    uses = ("videos", "partial")

    def __init__(self, folder: SourcePath, options: Options) -> None:
        self._meta = meta = Meta.for_reading(folder.watched(), options)
        super().__init__(folder, f"lerobot_v{meta.version}", SHIFTS["from"])
        self.count, self._codecs = len(meta.listed), options.codecs
        self._files = files = Files(meta, options)
        self._ids = Ids(meta, files)
        there = [episode for episode in meta.listed if not files.lacks(episode)]
        if missing := files.missing():
            what, only_videos = missing
            if not (options.partial and there):
                in_part = f"take the {_args.counted(len(there), 'whole episode')} with --partial"
                ways = ["Download it", *[f"{in_part} (partial=True)"] * bool(there)]
                raise ConversionError(
                    f"{what} {', or '.join(ways + [WITHOUT_VIDEOS] * only_videos)}."
                )
            lost = _args.counted(self.count - len(there), "episode")
            self.notes.append(f"Not carried: {lost} whose files are not all there. {what}")
        first = next((episode for episode in there if episode.rows), None)
        self._cameras = {
            key: Camera.found(meta, key, Video(files[first.clips[key].path]))
            for key in files.cameras
            if first is not None
        }
        self.notes += [f"Not carried: {key}, since {why}." for key, why in files.absent.items()]
        if first is not None:
            self._features = Features(meta, files, options, files.data_file(first).file)
            self.card = steps.card_of(meta, self._features.kept)
            for why, names in self._features.missed.items():
                self.notes += left_out(names, why)
        if decoded := [k for k in files.cameras if not is_kept(self._codecs, k)]:
            self.notes.append(f"From lossy video: {', '.join(decoded)}.")
        if not options.videos:
            self.notes += left_out(meta.videos, "videos, as asked")
        self.notes += left_out(steps.COUNTERS[::2], "counters")
        self.notes += left_out(meta.not_carried(), "no column or field holds them")

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        videos: dict[str, Video] = {}
        with closing(OpenFiles(lambda file: self._features.open(file), limit=1)) as opened:
            for position in self._positions(start, stop):
                listed = self._meta.listed[position]
                if not listed.rows:
                    label = steps.label_of(self._meta.folder, listed)
                    yield Episode(without_steps(), position, label)
                elif not self._files.lacks(listed):
                    data = self._files.data_file(listed)
                    arrays = opened.arrays(data.file)
                    table = views(arrays.columns, *data.rows_of(listed))
                    paths = [listed.clips[key].path for key in self._cameras]
                    videos = {p: videos.get(p) or Video(self._files[p]) for p in paths}
                    episode = self._episode(position, data.file, table, videos, arrays.notes())
                    data.file.holder.check(data.file.name)
                    yield episode

    def _episode(
        self,
        position: int,
        file: SourcePath,
        table: Columns,
        videos: dict[str, Video],
        notes: list[str],
    ) -> Episode:
        meta, listed = self._meta, self._meta.listed[position]
        found = steps.in_memory(steps.shaped(meta, file, table))
        times = steps.timestamps(meta, found, listed.rows)
        cameras = steps.unread_cameras(meta, listed.rows)
        for key, camera in self._cameras.items():
            video = videos[listed.clips[key].path]
            frames = frames_of_rows(video, listed, key, meta.fps, lambda: times)
            cameras[key] = camera.rows(video, np.asarray(frames))
            notes += self._video_notes(camera, video, packets_of(cameras[key]) is not None)
            if drifts(times, meta.fps):
                notes.append(f"{DRIFT} {BY_COUNT if isinstance(frames, range) else BY_TIME}")
        if steps.unknown_tasks(meta, found):
            notes.append(f"{TASK} is empty where meta/tasks lacks a row's task_index.")
        unused = {*self._features.left_out, *self._files.absent}
        episode = steps.episode_of(meta, position, file, found, cameras, notes, unused)
        episode.identity = partial(self._ids.identity, position)
        return episode

    def _video_notes(self, camera: Camera, video: Video, keepable: bool) -> list[str]:
        key = camera.column.name
        notes = [f"{key} holds millimetres, from its video's depth codes."]
        notes *= camera.millimetres is not None
        if is_kept(self._codecs, key) and not keepable:
            why = video.why_not_kept if camera.column.dtype == np.uint8 else "it is depth"
            notes.append(f"{key} cannot be kept as it is, since {why}. It is stored decoded.")
        return notes
