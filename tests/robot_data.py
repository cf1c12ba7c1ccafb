"""Small LeRobot datasets. Each video frame shows its number in binary, as 16 bars."""

import json
import os
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from collector.formats.frames.scheduling import usual_scheduling

CAMERA = "observation.images.top"
STATE = "observation.state"
TASKS = {3: "close the drawer", 7: "pick up the cup"}
JOINTS = ["shoulder", "elbow"]
FPS = 30
V2_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V2_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
V3_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
V3_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
#: The encoder, its options and the container's.
ENCODINGS = {
    "h264": ("libx264", {"g": "4", "bf": "0", "crf": "10", "sc_threshold": "0"}, {}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}, {"movflags": "faststart"}),
    "b-frames": ("libx264", {"g": "8", "x264-params": "b-adapt=0:bframes=2:scenecut=0"}, {}),
    "open groups": (
        "libx265",
        {"x265-params": "keyint=6:bframes=3:b-adapt=0:scenecut=0:log-level=0:pools=none"},
        {},
    ),
    "bt709": ("libx264", {"g": "2", "colorspace": "bt709", "color_range": "pc"}, {}),
    "mpeg4": ("mpeg4", {"g": "5"}, {}),
    "fragments": ("libx264", {"g": "4", "bf": "0"}, {"movflags": "frag_keyframe+empty_moov"}),
}


def place(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def picture(number):
    bars = np.repeat((number >> np.arange(16) & 1) * 255, 8).astype(np.uint8)
    pixels = np.broadcast_to(bars[None, :, None], (64, 128, 3)).copy()
    pixels[48:] = 200, 40, 90
    return pixels


def shown(frames):
    return ((frames[..., 8, 4::8, 0] > 127) @ (1 << np.arange(16))).tolist()


def write_video(path, numbers, encoding="h264", fps=FPS):
    av = pytest.importorskip("av")
    os.environ.setdefault("SVT_LOG", "1")
    codec, options, muxing = ENCODINGS[encoding]
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=Fraction(fps), options=options)
        stream.width, stream.height, stream.pix_fmt = 128, 64, "yuv420p"
        with usual_scheduling():
            container.start_encoding()
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), "rgb24")))
        container.mux(stream.encode())


def decoded(path):
    av = pytest.importorskip("av")

    def pixels(frame):
        # Before 17, PyAV takes every video for BT.601 unless it is told otherwise.
        colors = {"src_colorspace": frame.colorspace, "src_color_range": frame.color_range}
        return frame.to_ndarray(format="rgb24", dst_colorspace="default", **colors)

    with av.open(str(path)) as container:
        return np.stack(list(map(pixels, container.decode(video=0))))


def rows_of(number, count, first):
    steps = np.arange(count)
    return {
        STATE: [np.float32([number, t]) for t in steps],
        "action": [np.float32([number + 1, t + 1]) for t in steps],
        "next.reward": np.float32(steps + 1),
        "next.done": steps == count - 1,
        "next.truncated": (steps == count - 1) & (number % 2 == 1),
        "timestamp": np.float32(steps / FPS),
        "frame_index": steps,
        "episode_index": np.full(count, number),
        "index": first + steps,
        "task_index": np.where(steps < 2, 7, 3),
    }


def dataset(root, version=3, lengths=(7, 5, 6), encoding="h264", change=None, per_file=2):
    """Frames count through the whole dataset. `change(number, rows)` edits an episode's table."""
    firsts = np.cumsum([0, *lengths]).tolist()
    tables = []
    for number, count in enumerate(lengths):
        rows = rows_of(number, count, firsts[number])
        if change is not None:
            change(number, rows)
        tables.append(pa.table(rows))
    features = {
        STATE: {"dtype": "float32", "shape": [2], "names": {"motors": JOINTS}},
        "action": {"dtype": "float32", "shape": [2], "names": [JOINTS]},
    }
    if encoding:
        features[CAMERA] = {"dtype": "video", "shape": [64, 128, 3]}
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "robot_type": "arm"}
    info |= {"features": features, "total_episodes": len(lengths), "total_frames": firsts[-1]}
    listed = [
        {"episode_index": number, "length": count, "tasks": list(TASKS.values())}
        for number, count in enumerate(lengths)
    ]
    tasks = [{"task_index": index, "task": text} for index, text in TASKS.items()]
    if version == 2:
        info |= {"data_path": V2_DATA, "video_path": V2_VIDEO}
        for number, table in enumerate(tables):
            fields = {"episode_chunk": 0, "episode_index": number, "video_key": CAMERA}
            pq.write_table(table, place(root, V2_DATA.format(**fields)))
            if encoding:
                frames = range(firsts[number], firsts[number + 1])
                write_video(place(root, V2_VIDEO.format(**fields)), frames, encoding)
        for name, lines in (("episodes", listed), ("tasks", tasks)):
            place(root, f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    else:
        info |= {"data_path": V3_DATA, "video_path": V3_VIDEO}
        for file, low in enumerate(range(0, len(lengths), per_file)):
            high = min(low + per_file, len(lengths))
            fields = {"chunk_index": 0, "file_index": file, "video_key": CAMERA}
            table = pa.concat_tables(tables[low:high])
            pq.write_table(table, place(root, V3_DATA.format(**fields)), row_group_size=7)
            if encoding:
                frames = range(firsts[low], firsts[high])
                write_video(place(root, V3_VIDEO.format(**fields)), frames, encoding)
            for number in range(low, high):
                for prefix in ("data", f"videos/{CAMERA}"):
                    listed[number] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": file}
                for end, first in (("from", firsts[number]), ("to", firsts[number + 1])):
                    listed[number][f"videos/{CAMERA}/{end}_timestamp"] = (first - firsts[low]) / FPS
        episodes = place(root, "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(listed), episodes)
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def videos(root):
    return sorted(root.rglob("*.mp4"))


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_episodes(root, name, values):
    path = root / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pa.table(pq.read_table(path).to_pydict() | {name: values}), path)


def with_depth(root, codes, **info):
    """Replace the videos of a version 2 dataset of one episode by these 12-bit codes."""
    av = pytest.importorskip("av")
    with av.open(str(videos(root)[0]), "w") as container:
        # With B-frames allowed, muxing a video of two frames fails at random.
        options = {"x265-params": "lossless=1:keyint=2:bframes=0:log-level=0:pools=none"}
        stream = container.add_stream("libx265", rate=FPS, options=options)
        stream.width, stream.height, stream.pix_fmt = 128, 64, "gray12le"
        for code in codes:
            frame = av.VideoFrame.from_ndarray(np.full((64, 128), code, np.uint16), "gray12le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    info = {"is_depth_map": True, **{f"video.{name}": value for name, value in info.items()}}
    edit_info(root, lambda own: own["features"][CAMERA].update(shape=[64, 128, 1], info=info))
    return root
