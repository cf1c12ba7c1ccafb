"""LeRobot datasets as labs publish them, which is not always as LeRobot writes them."""

import datetime
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from robot_data import CAMERA, STATE, dataset, edit_episodes, edit_info, shown, videos

import collector
from collector import CollectorError, CollectorWarning, ConversionError, Dataset, SequenceLoader
from collector.dataset.dataset import view_of
from collector.exchange.opening import open_sources

pytestmark = pytest.mark.filterwarnings("error::collector.CollectorWarning")
EXTRA = "observation.task_info"
GHOST = "observation.images.ghost"


def declare(root, **features):
    edit_info(root, lambda info: info["features"].update(features))
    return root


def with_feature(root, version, values, feature, name=EXTRA):
    """`values(number, count)` gives an episode's rows. Each episode has a data file."""

    def change(number, rows):
        rows[name] = values(number, len(rows[STATE]))

    dataset(root, version, encoding=None, change=change, per_file=1)
    return declare(root, **{name: feature}) if feature else root


def imported(source, **options):
    target = source.with_name(f"copy-{len(list(source.parent.iterdir()))}")
    report = collector.convert(source, target, "parquet", **options)
    return Dataset(target), str(report)


def assert_same(data, other):
    assert data.records == other.records and len(data)
    np.testing.assert_equal(list(data), list(other))


def assert_usable(source, data):
    """Everything that needs ids works."""
    sidecar, ids = source.with_name("sidecar"), [record.id for record in data.records]
    assert len(set(ids)) == 3 and data[1][STATE][:, 0].tolist() == [1] * 6
    with SequenceLoader(data, 2, 2, sampler="epoch", seed=0) as loader:
        next(loader)
        state, following = loader.state_dict(), next(loader)
        loader.load_state_dict(state)
        np.testing.assert_equal(next(loader), following)
    options = {"columns": [STATE], "sidecar": sidecar}
    collector.tag(Dataset(source, **options), ids[1:2], bad=True)
    assert ["bad" in record.metadata for record in Dataset(source, **options).records] == [0, 1, 0]
    assert len(set(view_of(data).index.former_ids)) == 3


def floats(sizes):
    return lambda number, count: [np.ones(sizes[number], np.float32)] * count


def ragged(number, count):
    return [[1.0] * (row + 1) for row in range(count)]


OPEN = {"dtype": "float32", "shape": [None]}
VARYING = {
    "between episodes": (floats([4, 7, 4]), OPEN),
    "in large rows": (floats([400, 700, 400]), OPEN),
    "within an episode": (ragged, {"dtype": "float32", "shape": [-1]}),
    "undeclared": (ragged, None),
    "lists of texts": (lambda n, count: [["cup"] * (n + 1)] * count, {"dtype": "string"}),
    "bytes": (lambda n, count: [b"\x80" * (3 + (n == 1))] * count, {"dtype": "binary"}),
    "null at first": (
        lambda n, count: pa.array([[1.0, 2.0] if n else None] * count, pa.list_(pa.float32())),
        OPEN,
    ),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", VARYING)
def test_a_feature_whose_shape_varies_is_left_out_by_name(tmp_path, version, kind):
    source = with_feature(tmp_path / "in", version, *VARYING[kind])
    with pytest.warns(CollectorWarning, match=f"shape varies.: {EXTRA}"):
        data = Dataset(source)
    copy, report = imported(source)
    assert EXTRA not in data.schema and f"Not carried (their shape varies): {EXTRA}." in report
    assert_same(data, copy)
    assert collector.verify(source).ok
    assert_usable(source, Dataset(source, columns=[STATE, "action"]))


@pytest.mark.parametrize("sizes", [[4, 7, 4], [400, 700, 400]])
def test_a_shape_may_vary_between_the_episodes_of_one_file(tmp_path, sizes):
    def change(number, rows):
        rows[EXTRA] = floats(sizes)(number, len(rows[STATE]))

    source = dataset(tmp_path / "in", encoding=None, change=change, per_file=3)
    copy, report = imported(declare(source, **{EXTRA: OPEN}))
    assert len(copy) == 3 and f"shape varies): {EXTRA}" in report
    assert_usable(source, Dataset(source, columns=[STATE]))


@pytest.mark.parametrize("kind", ["open", "binary"])
def test_a_feature_that_may_vary_and_does_not_is_kept(tmp_path, kind):
    values, feature = floats([4, 4, 4]), OPEN
    if kind == "binary":
        values, feature = lambda n, count: [b"\1" * 4] * count, {"dtype": "binary", "shape": [1]}
    source = with_feature(tmp_path / "in", 2, values, feature)
    assert Dataset(source)[2][EXTRA].tolist() == [[1] * 4] * 7
    assert_same(Dataset(source), imported(source)[0])


def test_ids_of_the_first_release_hold_where_a_feature_is_now_left_out(tmp_path):
    source = with_feature(tmp_path / "in", 2, *VARYING["between episodes"])
    released = [
        "38ee24d37f2f6d51a2d984a53d91bb5d",
        "721b44abf82dd72c22440198f7afd465",
        "dfad1cf72e8919890f42eef4776b49a3",
    ]
    with pytest.warns(CollectorWarning):
        assert view_of(Dataset(source)).index.former_ids.tolist() == released
    assert [episode.former_id for episode in open_sources(source)[0].episodes()] == released
    assert imported(source, ids=released[1:2])[0][0][STATE][0].tolist() == [1, 0]


def test_internvla_opens_without_its_pickles(shared, tmp_path):
    source, camera = shared / "more-samples/internvla_pick_place", "video.ego_view"
    pytest.importorskip("av")
    with pytest.warns(CollectorWarning, match="camera video.base_view_2.*annotation.bbox3d"):
        data = Dataset(source)
    assert not [name for name in data.schema if "annotation" in name]
    assert data.read(0, 0, 2)[camera].shape == (2, 480, 640, 3)
    collector.convert(source, tmp_path / "out", "parquet", videos=False)
    table = pq.read_table(source / "data/chunk-000/episode_000002.parquet")
    for episode in (data.read(0, columns=["action/joints"]), Dataset(tmp_path / "out")[2]):
        assert episode["action/joints"][1:].tolist() == table["action.joints"].to_pylist()


def pictures(number, count):
    return [{"bytes": b"\x89PNG\r\n\x1a\n" + b"cut short", "path": None}] * count


FIXED = {"dtype": "float32", "shape": [4]}
#: The rows, the declaration, and the number of the episode whose file is at fault.
UNREADABLE = {
    "ragged": (lambda n, count: (ragged if n == 1 else floats([4] * 3))(n, count), FIXED, 1),
    "another shape": (floats([4, 7, 4]), FIXED, 1),
    "another large shape": (floats([400, 700, 400]), FIXED, 1),
    "nulls": (lambda n, count: [1.0] * (count - 1) + [None if n == 1 else 1.0], None, 1),
    "damaged pictures": (pictures, {"dtype": "image", "shape": [8, 8, 3]}, 0),
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_faulty_column_stops_only_those_who_ask_for_it(tmp_path, version, kind):
    values, feature, number = UNREADABLE[kind]
    source = with_feature(tmp_path / "in", version, values, feature)
    assert_usable(source, Dataset(source, columns=[STATE, "action"]))
    assert len(imported(source, columns=[STATE])[0]) == 3
    file = sorted(source.glob("data/*/*"))[number]
    for read in (lambda: list(Dataset(source)), lambda: imported(source)):
        with pytest.raises(CollectorError, match=EXTRA) as raised:
            read()
        assert str(file) in str(raised.value)
    assert str(file) in str(collector.verify(source))


def test_a_damaged_page_stops_only_its_own_column(tmp_path):
    source = with_feature(tmp_path / "in", 2, floats([4, 4, 4]), FIXED)
    file = sorted(source.glob("data/*/*"))[1]
    footer, content = pq.read_metadata(file), bytearray(file.read_bytes())
    at = footer.row_group(0).column(footer.num_columns - 1).data_page_offset
    content[at : at + 8] = b"\xff" * 8
    file.write_bytes(content)
    assert Dataset(source).read(1, columns=[STATE])[STATE][:, 0].tolist() == [1] * 6
    with pytest.raises(CollectorError, match=f"(?s)column '{EXTRA}' of {file}"):
        Dataset(source)[1]


@pytest.mark.parametrize(
    "cell",
    [
        pa.scalar([("a", 1)], pa.map_(pa.string(), pa.int64())),
        pa.scalar([{"role": "user", "at": 0.5}]),
        pa.scalar({"boxes": [[1, None]], "count": 1}),
        pa.scalar(datetime.timedelta(seconds=1)),
        pa.scalar(datetime.time(1)),
        pa.scalar([]),
        pa.scalar(None),
    ],
    ids=lambda cell: str(cell.type),
)
def test_no_type_of_another_column_stops_a_read(tmp_path, cell):
    source = with_feature(tmp_path / "in", 2, lambda n, count: pa.repeat(cell, count), None, "more")
    assert_usable(source, Dataset(source, columns=[STATE]))
    assert len(imported(source)[0]) == 3 and collector.verify(source).ok


@pytest.mark.parametrize("size", [2, 400])
def test_a_vector_that_is_null_in_a_whole_file_is_zero_there(tmp_path, size):
    def values(number, count):
        return pa.array([None if number == 1 else [1] * size] * count, pa.list_(pa.int64()))

    source = with_feature(tmp_path / "in", 2, values, {"dtype": "int64", "shape": [size]}, "box")
    assert [int(episode["info/box"].sum()) for episode in Dataset(source)] == [
        7 * size,
        0,
        6 * size,
    ]
    assert_same(Dataset(source), imported(source)[0])


def test_a_large_feature_may_have_a_slash_in_its_name(tmp_path):
    source = with_feature(tmp_path / "in", 2, floats([400] * 3), None, "observation/cloud")
    assert_same(Dataset(source), imported(source)[0])


def test_of_two_features_with_one_column_the_other_is_named(tmp_path):
    source = with_feature(tmp_path / "in", 2, lambda n, count: [True] * count, None, "done")
    with pytest.warns(CollectorWarning, match="column's name.: done"):
        data = Dataset(source)
    copy, report = imported(source)
    assert data[1]["info/done"].tolist() == [0, 0, 0, 0, 0, 1] and "column's name): done" in report
    assert_same(data, copy)


@pytest.mark.parametrize(
    ("features", "shifted", "unshifted"),
    [
        (["actions.joint.position", "actions.grip"], ["action/joint.position", "action/grip"], []),
        (["action_left", "action_right"], ["action/left", "action/right"], []),
        (["actions", "action.grip"], ["action", "info/action.grip"], []),
        (["action", "actions.grip"], ["action"], ["info/actions.grip"]),
    ],
)
def test_actions_go_by_several_names(tmp_path, features, shifted, unshifted):
    def change(number, rows):
        rows.update(dict.fromkeys(features, rows.pop("action")))

    source = dataset(tmp_path / "in", 3, [3], encoding=None, change=change)
    collector.convert(source, tmp_path / "export", "lerobot")
    assert_same(Dataset(source), imported(source)[0])
    for episode in (Dataset(source)[0], Dataset(tmp_path / "export")[0]):
        found = {name: rows[:, 1].tolist() for name, rows in episode.items() if "action" in name}
        assert found == dict.fromkeys(shifted, [0, 1, 2, 3]) | dict.fromkeys(
            unshifted, [1, 2, 3, 0]
        )


@pytest.mark.parametrize("version", [2, 3])
def test_a_camera_without_any_video_is_left_out_by_name(tmp_path, version):
    source = dataset(tmp_path / "in", version)
    whole = Dataset(source)
    records, episodes = list(whole.records), list(whole)
    declare(source, **{GHOST: {"dtype": "video", "shape": [8, 8, 3]}})
    with pytest.warns(CollectorWarning, match=f"Leaving out the camera {GHOST}"):
        data = Dataset(source)
    assert data.records == records == pickle.loads(pickle.dumps(data)).records
    np.testing.assert_equal(list(data), episodes)
    for columns in (None, ["observation.*", "info"]):
        copy, report = imported(source, columns=columns)
        assert f"Not carried: {GHOST}" in report
        assert_same(data, copy)
    assert len(Dataset(source, columns=[CAMERA])) == 3
    checked = collector.verify(source)
    assert [GHOST in str(problem) for problem in checked.problems] == [True]
    assert checked.episodes == 3


def test_a_camera_that_is_asked_for_by_name_is_not_given_up(tmp_path):
    source = dataset(tmp_path / "in", 2)
    shutil.rmtree(source / "videos")
    with pytest.warns(CollectorWarning, match="Leaving out 3 episodes of 3.*mp4 is missing"):
        assert not len(Dataset(source, columns=[CAMERA]))
    with pytest.raises(ConversionError, match="mp4 is missing"):
        imported(source, columns=[CAMERA])


def test_a_camera_comes_with_its_videos(tmp_path):
    source = dataset(tmp_path / "in", 2)
    (source / "videos").rename(tmp_path / "aside")
    with pytest.warns(CollectorWarning, match="no video at all"):
        data = Dataset(source)
    assert len(data) == 3 and CAMERA not in data[0]
    (tmp_path / "aside").rename(source / "videos")
    data.refresh()
    assert [shown(episode[CAMERA])[0] for episode in data] == [0, 7, 12]


@pytest.mark.parametrize(
    "damage",
    [
        lambda root: declare(root, **{CAMERA: {"dtype": "video", "shape": [0]}}),
        lambda root: edit_info(root, lambda info: info.update(video_path="{camera}.mp4")),
        lambda root: edit_episodes(root, f"videos/{CAMERA}/from_timestamp", [0, None, 0]),
        lambda root: videos(root)[0].write_bytes(b""),
    ],
)
def test_a_faulty_camera_stops_only_those_who_ask_for_it(tmp_path, damage):
    damage(source := dataset(tmp_path / "in"))
    assert_usable(source, Dataset(source, columns=[STATE]))
    assert len(imported(source, columns=[STATE])[0]) == 3
    with pytest.raises(CollectorError):
        list(Dataset(source))


def write_lines(name, *rows):
    return lambda root: (root / name).write_text("\n".join(map(json.dumps, rows)))


def set_info(**fields):
    return lambda root: edit_info(root, lambda info: info.update(fields))


def as_version_1(root):
    shutil.rmtree(root / "meta")
    (root / "meta_data").mkdir()
    (root / "meta_data/episode_data_index.safetensors").touch()


@pytest.mark.parametrize(
    ("version", "damage", "said"),
    [
        (2, write_lines("meta/episodes.jsonl", {"episode_index": 0}), "episodes.jsonl: .*length"),
        (2, write_lines("meta/episodes.jsonl", 7), "episodes.jsonl: "),
        (2, write_lines("meta/tasks.jsonl", {"task": "lift"}), "tasks.jsonl: .*task_index"),
        (2, lambda root: (root / "meta/episodes.jsonl").unlink(), "episodes.jsonl is missing"),
        (3, lambda root: edit_episodes(root, "length", [7, None, 6]), "episodes/.*000.parquet: "),
        (2, set_info(chunks_size=0), "info.json: .*chunks_size"),
        (2, set_info(data_path="{chunk_index}.parquet"), "info.json has the data_path.*episode_ch"),
        (3, set_info(storage_format="lance"), "info.json has storage_format 'lance'"),
        (3, set_info(codebase_version="v1.6"), "info.json has codebase_version v1.6.*v1_to_v2"),
        (3, write_lines("meta/info.json", {"fps": 30}), "info.json has no codebase_version"),
        (2, as_version_1, "LeRobot dataset of version 1.*v1_to_v2"),
    ],
)
def test_an_error_names_the_file_at_fault(tmp_path, version, damage, said):
    damage(source := dataset(tmp_path / "in", version, encoding=None))
    for read in (Dataset, imported):
        with pytest.raises(CollectorError, match=said):
            read(source)


def test_the_default_storage_may_be_named(tmp_path):
    set_info(storage_format="lerobot")(source := dataset(tmp_path / "in", encoding=None))
    assert Dataset(source).steps == 18


def test_real_version_1_is_not_called_damaged_or_skipped(shared):
    with pytest.raises(ConversionError, match="LeRobot dataset of version 1"):
        Dataset(shared / "more-samples/lerobot_v1_pusht", on_error="skip")


def test_what_else_is_listed_for_an_episode_is_said_to_be_lost(tmp_path):
    source = dataset(tmp_path / "in", encoding=None)
    edit_episodes(source, "action_config", [[{"skill": "Pick"}]] * 3)
    assert "holds them): each episode's action_config." in imported(source)[1]
