"""Bags that their own libraries write, with known delays, and real ones."""

import io
import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image
from robot_data import picture, shown

import collector
from collector import ConversionError, Dataset
from collector.cli.main import main
from collector.dataset.dataset import view_of

typesys = pytest.importorskip("rosbags.typesys")
pytest.importorskip("mcap")
pytest.importorskip("simplejpeg")

START, MS = 1_700_000_000 * 10**9, 10**6
KINDS = ["ros1", "ros1-lz4", "ros1-bz2", "sqlite", "mcap"]
MAPPING = {"top": "/cam", "joints": "/joint_states.position", "action": "/cmd.data"}


def jpeg(number, size=(128, 64)):
    Image.fromarray(picture(number)).resize(size).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


class Messages:
    """Makes the messages of one version of ROS."""

    def __init__(self, is_ros1):
        self.is_ros1 = is_ros1
        stores = typesys.Stores
        self.store = typesys.get_typestore(stores.ROS1_NOETIC if is_ros1 else stores.ROS2_HUMBLE)

    def make(self, name, *args, **fields):
        return self.store.types[name.replace("/", "/msg/")](*args, **fields)

    def header(self, ms):
        stamp = self.make("builtin_interfaces/Time", *divmod(START + ms * MS, 10**9))
        return self.make("std_msgs/Header", *[0] * self.is_ros1, stamp, "base")

    def frame(self, ms, data, format="jpeg"):
        data = np.frombuffer(data, np.uint8)
        return self.make("sensor_msgs/CompressedImage", self.header(ms), format, data)

    def joints(self, ms, **positions):
        values, none = np.array([*positions.values()], float), np.zeros(0)
        return self.make(
            "sensor_msgs/JointState", self.header(ms), [*positions], values, none, none
        )

    def number(self, value):
        return self.make("std_msgs/Float64", float(value))


def arm(make, delay=20, duration=2000):
    """Each entry is the time of logging, a topic and a message. Joints change their order."""
    for ms in range(0, duration + 1, 10):
        joints = {"j10": ms + 10, "j2": ms + 2}
        yield (
            ms + 1,
            "/joint_states",
            make.joints(ms, **dict(sorted(joints.items())[:: ms % 20 // 5 - 1])),
        )
        if ms % 50 == 0:
            yield ms, "/cmd", make.number(ms)
        if ms % 100 == 0:
            yield ms + delay, "/cam", make.frame(ms, jpeg(ms // 100))


def write_bag(folder, kind, entries=arm, name="run"):
    from rosbags import rosbag1, rosbag2

    make = Messages(kind.startswith("ros1"))
    folder.mkdir(exist_ok=True)
    if make.is_ros1:
        writer = rosbag1.Writer(path := folder / f"{name}.bag")
        writer.chunk_threshold = 2**13
        if "-" in kind:
            writer.set_compression(writer.CompressionFormat[kind[5:].upper()])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path := folder / name, version=9, storage_plugin=plugin)
    serialize, connections = (
        make.store.serialize_ros1 if make.is_ros1 else make.store.serialize_cdr,
        {},
    )
    with writer:
        for ms, topic, message in sorted(entries(make), key=lambda entry: entry[0]):
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=make.store)
            writer.write(connections[topic], START + ms * MS, serialize(message, kind))
    return path


def imported(source, target, mapping=MAPPING, fps=10, **options):
    report = collector.convert(source, target, "parquet", fps=fps, mapping=mapping, **options)
    return Dataset(target), str(report)


def stored_packets(data, name):
    episode = view_of(data).episode(0)
    groups = episode.packets(data.schema[name], 0, episode.rows).groups
    return [bytes(packet) for group in groups for packet in group.packets[group.skip :]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bag_is_an_episode_with_its_joints_by_name_and_its_own_bytes(tmp_path, kind):
    data, report = imported(write_bag(tmp_path, kind), tmp_path / "out")
    (rows,), times = data, np.arange(0, 2001, 100)
    assert rows["joints"].tolist() == np.stack([times + 2, times + 10], 1).tolist()
    assert rows["action"].tolist() == [0, *(times[1:] - 50)]
    assert stored_packets(data, "top") == [*map(jpeg, range(21))]
    assert shown(rows["top"]) == list(range(21)) and not rows["info/age/top"].any()
    assert data.card["names"] == {"joints": ["j2", "j10"]} and data.card["fps"] == 10
    assert "/joint_states.position: 201 values at 100.0 Hz" in report
    assert collector.verify(tmp_path / "out").ok


def test_without_a_mapping_it_lists_topics_and_one_that_works(tmp_path, capsys):
    words = ["convert", str(write_bag(tmp_path, "mcap")), str(tmp_path / "out")]
    assert main(words) == 1
    message = capsys.readouterr().err
    assert "/cam (sensor_msgs/msg/CompressedImage, 21 at 10 Hz)" in message
    flags = re.search(r"To start from: (.*?)( \(|\.?$)", message)[1]
    assert (
        main([*words, *shlex.split(flags), "--rule", "joint_states=linear", "--max-age", "1"]) == 0
    )
    assert {"cam", "joint_states", "action/cmd"} <= set(Dataset(tmp_path / "out").schema)


def test_clocks_that_disagree_by_more_than_a_row_must_be_chosen(tmp_path):
    bag = write_bag(tmp_path, "sqlite", lambda make: arm(make, delay=250))
    with pytest.raises(ConversionError, match=r"headers of /cam lie 0\.250 s.*--clock header"):
        imported(bag, tmp_path / "out")
    for clock, first in (("header", 2), ("log", 242)):
        rows = imported(bag, tmp_path / clock, clock=clock)[0][0]
        assert (rows["joints"][0, 0], shown(rows["top"])[0]) == (first, 0)


@pytest.mark.parametrize("kind", ["ros1", "ros1-lz4", "sqlite"])
def test_a_bag_that_was_cut_off_gives_what_it_holds(tmp_path, kind):
    bag = write_bag(tmp_path, kind, lambda make: arm(make, duration=8000))
    file = next(bag.glob("*.db3")) if bag.is_dir() else bag
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    data, report = imported(file, tmp_path / "out")
    assert 20 < data.steps < 70 and "was cut off" in report
    assert data[0]["joints"][:-2, 0].tolist() == list(range(2, 100 * data.steps - 100, 100))


def write_json_mcap(path, count, **options):
    from mcap.writer import Writer

    with path.open("wb") as file:
        writer = Writer(file, chunk_size=500, **options)
        writer.start()
        channel = writer.register_channel(
            "/pose", "json", writer.register_schema("Pose", "jsonschema", b"{}")
        )
        for n in range(count):
            data = json.dumps(
                {"position": {"x": n / 2 if n % 2 else n // 2, "y": 1}, "frame": "map"}
            )
            writer.add_message(channel, START + 100 * n * MS, data.encode(), 0)
        writer.finish()
    return path


def test_json_in_an_mcap_file_that_was_cut_off_or_damaged(tmp_path):
    whole = write_json_mcap(path := tmp_path / "run.mcap", 200).read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    data, report = imported(path, tmp_path / "out", {"pose": "/pose.position"})
    assert 50 < data.steps < 199 and "was cut off" in report
    assert data[0]["pose"][:3].tolist() == [[0, 1], [0.5, 1], [1, 1]]
    assert data.card["names"] == {"pose": ["x", "y"]}
    at = whole.index(b"zstd", 1000) + 30
    path.write_bytes(whole[:at] + bytes(20) + whole[at + 20 :])
    with pytest.raises(ConversionError, match=r"Cannot read .*run\.mcap"):
        imported(path, tmp_path / "damaged", {"pose": "/pose.position"})


def test_joints_from_two_publishers_and_several_topics_make_one_vector(tmp_path):
    def entries(make):
        for ms in range(0, 1001, 20):
            yield ms, "/joint_states", make.joints(ms, a=ms, c=3)
            yield ms, "/joint_states", make.joints(ms, b=2)
            yield ms, "/cmd", make.number(ms)
            yield ms, "/grip", make.number(-1)

    mapping = {"joints": "joint_states", "action": ["/cmd", "/grip.data"]}
    data, _ = imported(write_bag(tmp_path, "mcap", entries), tmp_path / "out", mapping)
    assert data[0]["joints"][1].tolist() == [100, 2, 3]
    assert data[0]["action"][:2].tolist() == [[0, 0], [80, -1]]
    assert data.card["names"] == {"joints": ["a", "b", "c"], "action": ["/cmd", "/grip.data"]}


@pytest.mark.parametrize("fps", [10, 4])
def test_video_keeps_its_packets_from_the_first_key_frame_on(tmp_path, fps):
    av = pytest.importorskip("av")
    context = av.CodecContext.create("libx264", "w")
    context.width, context.height, context.pix_fmt, context.gop_size = 128, 64, "yuv420p", 5
    context.options = {"tune": "zerolatency", "sc_threshold": "0"}
    frames = (av.VideoFrame.from_ndarray(picture(n), "rgb24") for n in range(26))
    packets = [bytes(packet) for frame in frames for packet in context.encode(frame)]

    def entries(make):
        return ((100 * n, "/cam", make.frame(100 * n, packets[n], "h264")) for n in range(2, 26))

    bag = write_bag(tmp_path, "mcap", entries)
    data, report = imported(bag, tmp_path / "out", {"top": "/cam"}, fps)
    numbers = [5 + 10 * row // fps for row in range(2 * fps + 1)]
    assert shown(data[0]["top"]) == numbers and "3 frames of /cam" in report
    assert stored_packets(data, "top") == [packets[n] for n in numbers]
    collector.convert(
        bag, tmp_path / "plain", fps=fps, mapping={"top": "/cam"}, codecs={"top": "lossless"}
    )
    np.testing.assert_array_equal(Dataset(tmp_path / "plain")[0]["top"], data[0]["top"])


def test_raw_frames_come_in_rgb_and_depth_in_its_units(tmp_path):
    colours, depth = picture(5), np.arange(12, dtype=np.uint16).reshape(3, 4) * 300

    def entries(make):
        def image(ms, encoding, is_big, rows):
            data = np.pad(rows.reshape(len(rows), -1).view(np.uint8), ((0, 0), (0, 4)))
            fields = *rows.shape[:2], encoding, is_big, data.shape[1], data.ravel()
            return make.make("sensor_msgs/Image", make.header(ms), *fields)

        for ms in (0, 100):
            yield ms, "/cam", image(ms, "bgr8", 0, colours[..., ::-1].copy())
            yield ms, "/depth", image(ms, "16UC1", 1, depth.astype(">u2"))

    mapping = {"top": "/cam", "depth": "/depth"}
    rows = imported(write_bag(tmp_path, "ros1", entries), tmp_path / "out", mapping)[0][0]
    np.testing.assert_array_equal(rows["top"][1], colours, strict=True)
    np.testing.assert_array_equal(rows["depth"][1], depth, strict=True)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda make: (900, "/cam", make.frame(900, jpeg(0, (64, 64)))), "/cam gave .* 64x64"),
        (lambda make: (1900, "/cam", make.frame(100, jpeg(0))), "clock of /cam jumps back by 1.7"),
        (lambda make: (900, "/joint_states", make.joints(900, j2=1)), "same joint in unlike sets"),
    ],
)
def test_a_bad_bag_is_named_and_costs_no_other(tmp_path, odd, words):
    bad = write_bag(tmp_path / "bags", "ros1", lambda make: [*arm(make), odd(make)], "a")
    write_bag(tmp_path / "bags", "sqlite", name="b")
    with pytest.raises(ConversionError, match=rf"a\.bag: .*{words}.*The other bags are stored"):
        imported(tmp_path / "bags", tmp_path / "out")
    bad.unlink()
    assert [r.steps for r in imported(tmp_path / "bags", tmp_path / "out")[0].records] == [20]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("/camera", "no message for '/camera'. Its topics are: /cam "),
        ("/joint_states.angle", "has no .angle. The fields there are: header, name, position"),
        ("/joint_states.effort", "has no value that can be used"),
    ],
)
def test_a_wrong_mapping_says_what_there_is(tmp_path, text, words):
    with pytest.raises(ConversionError, match=words):
        imported(write_bag(tmp_path, "mcap"), tmp_path / "out", {"observ": text})


@pytest.mark.parametrize(
    "name",
    ["mcap-explorer/demo.mcap", "webviz/example.bag", "robot_calibration", "ros2bag_tools"],
)
def test_real_bags_import_with_the_mapping_that_is_offered(tmp_path, shared, name):
    source = shared / "more-samples/bags" / name
    with pytest.raises(ConversionError, match="To start from") as caught:
        collector.convert(source, tmp_path / "out")
    fps, mapping = re.search(r"\(fps=(\d+), mapping=(.*)\)", str(caught.value)).groups()
    data, report = imported(source, tmp_path / "out", json.loads(mapping), int(fps), clock="log")
    print(caught.value, report, data.schema, sep="\n")
    assert data.steps and json.loads(mapping).keys() <= set(data.schema)
    assert collector.verify(tmp_path / "out").ok
