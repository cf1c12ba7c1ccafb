import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from robot_data import (
    CAMERA,
    ENCODINGS,
    FPS,
    STATE,
    TASKS,
    dataset,
    decoded,
    edit_episodes,
    edit_info,
    picture,
    shown,
    videos,
    with_depth,
    write_video,
)

import collector
from collector import ConversionError
from collector.dataset.dataset import view_of
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video

RELEASED_IDS = [
    "57ec7d2ef594e0d01cf0afaf17c8716d",
    "ad8f0ae19b12634640b8b4588c958223",
    "13290d186298fbb8db278c4ad2af6027",
]


def imported(source, **options):
    target = source.with_name(f"{source.name}-{len(list(source.parent.iterdir()))}")
    report = collector.convert(source, target, **options)
    return collector.Dataset(target), str(report)


def codecs_of(data, name=CAMERA):
    readers = [shard.frames(name) for shard in view_of(data).index.shards()]
    return {reader and reader.format.codec for reader in readers}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_kept_and_decoded_videos_have_the_pixels_that_pyav_shows(tmp_path, encoding):
    source = dataset(tmp_path / "in", 3, (7, 5, 9), encoding, per_file=3)
    frames = decoded(videos(source)[0])
    assert shown(frames) == list(range(21))
    kept, report = imported(source, codecs="keep", part_bytes=300)
    for data in (kept, imported(source, part_bytes=80_000)[0]):
        for episode, (first, end) in zip(data, ((0, 7), (7, 12), (12, 21)), strict=True):
            np.testing.assert_array_equal(episode[CAMERA], frames[[*range(first, end), end - 1]])
    why = {"b-frames": "out of order", "open groups": "out of order", "mpeg4": "codec is mpeg4"}
    assert why.get(encoding, "") in report and ("cannot be kept" in report) == (encoding in why)
    assert (codecs_of(kept) == {None}) == (encoding in why)


def test_keeping_real_av1_adds_little_to_its_size(shared, tmp_path):
    source = shared / "samples/lerobot_v3"
    assert "--codec keep" in str(collector.convert(source, tmp_path / "dry", dry_run=True))
    collector.convert(source, tmp_path / "out", "parquet", codecs="keep")
    size = sum(path.stat().st_size for path in (tmp_path / "out").iterdir())
    assert size < 1.05 * sum(path.stat().st_size for path in source.glob("[dv]*/**/*.*"))


def test_image_features_are_kept(tmp_path):
    def add_pictures(number, rows):
        files = [io.BytesIO() for _ in rows[STATE]]
        for row, file in enumerate(files):
            Image.fromarray(picture(row)).save(file, "PNG")
        rows[CAMERA] = pa.array([{"bytes": file.getvalue(), "path": None} for file in files])

    data, _ = imported(dataset(tmp_path / "in", encoding=None, change=add_pictures), codecs="keep")
    assert codecs_of(data) == {"png"} and shown(data[1][CAMERA]) == [0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("version", [2, 3])
def test_each_row_has_its_task_and_the_ids_of_the_first_release_still_select(tmp_path, version):
    data, _ = imported(dataset(tmp_path / "in", version), ids=RELEASED_IDS[:2])
    assert data[1]["info/task"].tolist() == [TASKS[7]] * 2 + [TASKS[3]] * 4
    assert [record.metadata["episode_index"] for record in data.records] == [0, 1]


def test_a_task_that_is_not_listed_is_reported(tmp_path):
    source = dataset(tmp_path / "in", 2, encoding=None)
    (source / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 7, "task": "lift"}))
    data, report = imported(source)
    assert data[1]["info/task"].tolist() == ["lift"] * 2 + [""] * 4 and "lacks a row's" in report


@pytest.mark.parametrize(
    ("info", "codes", "millimetres"),
    [
        ({}, [397, 755, 1365, 2689], [500, 1000, 2000, 5000]),
        ({"use_log": False, "depth_min": 1, "depth_max": 5.095}, [0, 7, 4095], [1000, 1007, 5095]),
        ({"depth_max": 100.0}, [0, 4095], [10, 100_000]),
    ],
)
def test_depth_arrives_in_millimetres(tmp_path, info, codes, millimetres):
    source = with_depth(dataset(tmp_path / "in", 2, [len(codes)]), codes, **info)
    data, report = imported(source, codecs="keep")
    np.testing.assert_allclose(data[0][CAMERA][:-1, 5, 5], millimetres, atol=1)
    assert "millimetres" in report and "since it is depth" in report


@pytest.mark.parametrize("stale", [[0, 0, 0], [1, 1, 0], [5, 6, 7]])
def test_episodes_are_found_where_the_file_index_is_stale(tmp_path, stale):
    source = dataset(tmp_path / "in", encoding=None)
    right, _ = imported(source)
    edit_episodes(source, "data/file_index", stale)
    data, _ = imported(source)
    assert data.records == right.records and data[2][STATE][0].tolist() == [2, 0]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("rate", "start"), [(25, 0), (36, 0), (FPS, 1000)])
def test_a_robots_own_clock_does_not_move_frames(tmp_path, version, rate, start):
    def clock(number, rows):
        rows["timestamp"] = np.float32(start + rows["frame_index"] / rate)

    data, report = imported(dataset(tmp_path / "in", version, change=clock))
    assert shown(data[1][CAMERA]) == [7, 8, 9, 10, 11, 11] and "row n got frame n" in report


def test_timestamps_choose_among_more_frames_than_rows(tmp_path):
    source = dataset(tmp_path / "in", 2, [4])
    write_video(videos(source)[0], range(12), fps=3 * FPS)
    for codecs in (None, "keep"):
        assert shown(imported(source, codecs=codecs)[0][0][CAMERA]) == [0, 3, 6, 9, 9]


def test_a_clock_that_cannot_be_matched_is_named(tmp_path):
    source = dataset(tmp_path / "in", 2, [4], change=lambda _, r: r.update(timestamp=[5.0] * 4))
    write_video(videos(source)[0], range(5))
    with pytest.raises(ConversionError, match="5 frames for the 4 rows.*timestamp"):
        imported(source)


def test_a_row_never_gets_a_frame_of_the_next_episode(tmp_path):
    source = dataset(tmp_path / "in")
    edit_episodes(source, f"videos/{CAMERA}/to_timestamp", [6 / FPS, 12 / FPS, 6 / FPS])
    with pytest.raises(ConversionError, match="6 frames for the 7 rows of episode 0"):
        imported(source)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("lost", ["mp4", "parquet"])
def test_a_partial_download_converts_when_asked_and_keeps_its_ids(tmp_path, version, lost):
    source = dataset(tmp_path / "in", version)
    whole = [record.id for record in collector.Dataset(source).records]
    min(source.glob(f"[dv]*/**/*.{lost}")).unlink()
    with pytest.raises(ConversionError, match=f"{lost} is missing.*--partial"):
        imported(source)
    data, report = imported(source, partial=True)
    assert [record.id for record in data.records] == whole[version - 1 :]
    assert f"Not carried: {version - 1} episode" in report


def test_a_camera_that_is_not_selected_need_not_be_there(tmp_path):
    source = dataset(tmp_path / "in")
    groups = [record.group for record in collector.Dataset(source).records]
    shutil.rmtree(source / "videos")
    data, report = imported(source, columns=[STATE])
    assert [record.group for record in data.records] == groups and CAMERA in report


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "cut short|ends before"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<html>not found</html>", "no mp4"),
    ],
)
def test_a_damaged_video_is_named(tmp_path, damage, said):
    source = dataset(tmp_path / "in")
    videos(source)[1].write_bytes(damage(videos(source)[1].read_bytes()))
    with pytest.raises(ConversionError, match=f"file-001.mp4.*({said})"):
        imported(source)


def test_what_else_the_metadata_holds_is_said_to_be_lost(tmp_path):
    source = dataset(tmp_path / "in", encoding=None)
    assert "no column or field" not in imported(source)[1]
    (source / "meta/modality.json").write_text("{}")
    edit_info(source, lambda info: info.update(splits={"train": "0:2", "test": "2:3"}))
    edit_info(source, lambda info: info["features"]["action"].update(names=["joints"]))
    assert "meta/modality.json, the splits, the names of action" in imported(source)[1]


def test_a_video_with_any_byte_of_its_table_changed_reads_or_is_named(tmp_path):
    write_video(path := tmp_path / "video.mp4", range(9), "b-frames")
    data, refused = path.read_bytes(), 0
    for at in range(data.index(b"moov"), len(data), 3):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0xC1]) + data[at + 1 :])
        try:
            video = Video(SourcePath.of(path))
            video.decode((64, 128, 3), {len(video) - 1: [np.empty((64, 128, 3), np.uint8)]})
        except ConversionError as error:
            refused += "video.mp4" in str(error) or pytest.fail(str(error))
    assert refused > 30
