"""What clipping, saving and mixing cost.

python benchmarks/views.py [sampling] [saving] [opening] [mixing]
"""

import statistics
import time
from functools import partial
from pathlib import Path
from unittest import mock

from common import corpus, folder_bytes, rates, report, run_parts, write
from frames import episode_of, footage, repeat
from million import write_short_episodes

import collector
from collector import Dataset, SequenceLoader, Share
from collector.formats.frames.decode import VideoDecoder

ONE_THREAD = {"threads": 1, "prefetch": 0, "processes": 0}


def videos(folder: Path, count: int) -> Path:
    if not (path := folder / f"{count} videos").exists():
        one = folder / f"one of {count}"
        write(one, [episode_of(footage("rgb224"))], "parquet", codecs={"image": "h264"})
        repeat(one, path, count)
    return path


def walker(folder: Path) -> Path:
    if not (path := folder / "walker").exists():
        write(path, corpus("walker", 40), "parquet")
    return path


def trimmed(record: collector.EpisodeRecord) -> list[tuple[int, int]]:
    return [(11, record.steps // 2), (record.steps // 2 + 20, record.steps - 5)]


def sampling(folder: Path) -> None:
    chunks = {"offsets": {"image": [-1, 0], "action": range(1, 17)}, "pad": "edge"}
    cases = {
        "H.264, Diffusion Policy's windows": (Dataset(videos(folder, 200), cache_bytes=0), chunks),
        "walker, 16x64, no cache": (Dataset(walker(folder), cache_bytes=0), {"length": 64}),
        "walker, 16x64, in the cache": (Dataset(walker(folder)), {"length": 64}),
    }
    for title, (data, options) in cases.items():
        views = {"whole": data, "clipped": data.clip(trimmed)}
        loaders = {
            n: SequenceLoader(view, 16, **options, **ONE_THREAD) for n, view in views.items()
        }
        for _ in range(100):
            next(loaders["whole"])
        found = rates(
            {n: partial(next, each) for n, each in loaders.items()}, clock=time.process_time
        )
        report(f"{title}: clipped over whole", found["clipped"] / found["whole"], at_least=0.95)


def saving(folder: Path) -> None:
    data, before = Dataset(path := videos(folder, 200)), folder_bytes(path)
    with mock.patch.object(VideoDecoder, "frames") as decoding:
        collector.tag(data, {record.id: {"keep": trimmed(record)} for record in data.records})
        data.clip("keep").save("trimmed")
    written = 100 * (folder_bytes(path) / before - 1)
    report("Clipping and saving 200 videos: bytes written", written, "%", at_most=0.1)
    report("The same: frames decoded", decoding.call_count, "", at_most=0)


def opening(folder: Path) -> None:
    write_short_episodes(path := folder / "million", 10**6)
    # Saving reads every row, which would take minutes here and is not what is measured.
    with mock.patch("collector.dataset.saved._digests", return_value=["0" * 16] * 10**6):
        Dataset(path).clip(lambda record: [(2, 19)]).save("all")

    def seconds(**options: str) -> float:
        began = time.process_time()
        next(SequenceLoader(Dataset(path, **options), 16, 8, columns=["action"]))
        return time.process_time() - began

    ratio = statistics.median(seconds(view="all") / seconds() for _ in range(3))
    report("A million clips over a million episodes, to the first batch", ratio, at_most=2)


def mixing(folder: Path) -> None:
    for title, size in (("no cache", 0), ("in the cache", 2**30)):
        data = Dataset(walker(folder), cache_bytes=size)
        parts = [(data[10 * n : 10 * n + 10], 1 + n % 2) for n in range(4)]
        shares = [Share(view, frame_skip=skip) for view, skip in parts]
        mixed = SequenceLoader(shares, 64, 16, **ONE_THREAD)
        each = [SequenceLoader(v, 16, 16, frame_skip=skip, **ONE_THREAD) for v, skip in parts]
        calls = {"mixed": partial(next, mixed), "in turn": lambda each=each: list(map(next, each))}
        for _ in range(50):
            next(mixed)
        found = rates(calls, clock=time.process_time)
        ratio = found["mixed"] / found["in turn"]
        report(f"Four shares over their parts in turn, {title}", ratio, at_least=0.9)


if __name__ == "__main__":
    run_parts(sampling, saving, opening, mixing)
