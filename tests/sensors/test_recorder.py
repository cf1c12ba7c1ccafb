"""SensorRecorder. Stamps are given, so that nothing depends on how fast the test runs."""

import io
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from PIL import Image

import collector
from collector import Dataset, SchemaError, SensorRecorder, UsageError
from collector.dataset.dataset import view_of

MS = 10**6


def jpeg(level, size=(32, 24)):
    Image.new("RGB", size, (level, 0, 0)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def feed(robot, start, stop, without=()):
    """Joints at 200 Hz and commands at 20, whose values are their times in ms; a camera at 10."""
    for ms in range(start, stop, 5):
        values = {"joints": np.float32([ms, -ms]), "force": float(ms)}
        values |= {"action": [float(ms)]} if ms % 50 == 0 else {}
        values |= {"top": jpeg(ms // 100 % 256)} if ms % 100 == 0 else {}
        for name in values.keys() - without:
            robot.put(name, values[name], time_ns=ms * MS)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stored_steps(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Dataset(path).steps


def test_a_take_is_an_ordinary_episode_with_its_jpeg_bytes(tmp_path, format):
    pytest.importorskip("simplejpeg")
    options = {"rules": {"joints": "linear", "force": "all"}, "codecs": {"top": "keep"}}
    with SensorRecorder(tmp_path, format, fps=10, flush_seconds=0.1, **options) as robot:
        robot.start(task="pick")
        feed(robot, 0, 4000)
        wait_for(lambda: stored_steps(tmp_path))
        feed(robot, 4000, 6005)
        report = robot.stop(success=True, terminated=True)
    data = Dataset(tmp_path)
    (record,), rows, times = data.records, data[0], np.arange(0, 6001, 100)
    assert record.metadata == {"task": "pick", "success": True} and record.terminated
    assert data.card["fps"] == 10 and report.episodes == [record] and not report.gaps
    assert rows["joints"][:, 0].tolist() == times.tolist() and not rows["reward"].any()
    assert rows["action"][:, 0].tolist() == [0, *(times[1:] - 50)]
    assert rows["info/age/action"][1:] == pytest.approx(0.05)
    forces = np.concatenate(
        [f[:n] for f, n in zip(rows["force"], rows["force_length"], strict=True)]
    )
    assert forces.tolist() == list(range(0, 6001, 5))
    packets = view_of(data).episode(0).packets(data.schema["top"], 0, 61)
    assert [bytes(p) for group in packets.groups for p in group.packets] == [*map(jpeg, range(61))]
    assert report.sensors["joints"].rate == pytest.approx(200) and "joints: 1,201" in str(report)
    assert collector.verify(tmp_path).ok


def test_threads_put_at_once_by_the_default_clock(tmp_path):
    def run(name):
        for count in range(150):
            robot.put(name, count)
            time.sleep(0.002)

    with SensorRecorder(
        tmp_path,
        fps=50,
        max_age=30,
        rules={"a": "all", "b": "all"},
        max_lengths={"a": 256, "b": 256},
    ) as robot:
        robot.start()
        threads = [threading.Thread(target=run, args=(name,)) for name in "ab"]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        report = robot.stop()
    rows = Dataset(tmp_path)[0]
    assert [sensor.values for sensor in report.sensors.values()] == [150, 150]
    values = np.concatenate([a[:n] for a, n in zip(rows["a"], rows["a_length"], strict=True)])
    assert len(values) > 1 and (np.diff(values) == 1).all() and "action" not in rows


def test_a_discarded_take_leaves_nothing_and_the_others_stay(tmp_path):
    with SensorRecorder(tmp_path, "parquet", fps=10, flush_seconds=0.1) as robot:
        robot.start(take=1)
        feed(robot, 0, 1005, without={"top"})
        robot.stop()
        robot.start(take=2)
        feed(robot, 0, 5000, without={"top"})
        wait_for(lambda: stored_steps(tmp_path) > 10)
        robot.discard()
        robot.start(take=3)
        feed(robot, 0, 505, without={"top"})
    found = [(r.metadata["take"], r.steps, r.truncated) for r in Dataset(tmp_path).records]
    assert found == [(1, 10, None), (3, 5, False)] and collector.verify(tmp_path).ok


def test_a_gap_cuts_the_take_and_both_episodes_get_its_metadata(tmp_path):
    with SensorRecorder(tmp_path, fps=10, flush_seconds=0.1) as robot:
        robot.start()
        feed(robot, 0, 1005, without={"top"})
        feed(robot, 1005, 2000, without={"top", "force"})
        feed(robot, 2000, 5005, without={"top"})
        wait_for(lambda: stored_steps(tmp_path) > 20)
        with pytest.warns(collector.CollectorWarning, match=r"Gap: force .* from 1\.20 s to 2\.00"):
            robot.stop(success=False)
    data = Dataset(tmp_path)
    assert [e["joints"][[0, -1], 0].tolist() for e in data] == [[0, 1100], [2000, 5000]]
    assert [r.metadata for r in data.records] == [{"success": False}] * 2
    assert len({record.group for record in data.records}) == 1 and not data[1]["action"][0].any()


@pytest.mark.parametrize(
    ("name", "value", "ms", "words"),
    [
        ("top", jpeg(0, (16, 16)), 1000, "top gave a jpeg frame of 16x16 .* after .* 32x24"),
        ("top", b"text", 1000, "top gave 4 bytes"),
        ("top", np.zeros((24, 32, 3), np.uint8), 1000, "top gave an array after an image file"),
        (
            "joints",
            np.float32([1, 2, 3]),
            1000,
            r"joints gave a value of shape \(3,\) after \(2,\)",
        ),
        ("joints", [0.1, 0.2], 1000, "'joints' holds float32.*dtypes="),
        ("force", 1.0, 500, "stamp of force lies 1.495 s before its own earlier one"),
        ("force", 1.0, 10**9, "stamp of force lies .* after the newest of all"),
        ("force", 1.0, 0.5, "time_ns of force must be a whole number"),
    ],
)
def test_a_bad_value_is_refused_and_the_take_goes_on(tmp_path, name, value, ms, words):
    with SensorRecorder(tmp_path, fps=10) as robot:
        robot.start()
        feed(robot, 0, 2000)
        with pytest.raises((SchemaError, UsageError), match=words):
            robot.put(name, value, time_ns=ms * MS)
        feed(robot, 2000, 3005)
        with pytest.warns(collector.CollectorWarning, match=f"{name}: .*1 refused"):
            assert [record.steps for record in robot.stop().episodes] == [30]


def test_a_later_take_waits_for_the_folders_sensors_and_names_a_silent_one(tmp_path):
    for without in ((), {"force"}):
        with SensorRecorder(tmp_path, fps=10) as robot:
            robot.start()
            feed(robot, 0, 1005, without={"top", *without})
            if without:
                with pytest.raises(SchemaError, match="no value came from force"):
                    robot.stop()
                robot.start()
                feed(robot, 0, 500, without={"top", "force"})
                feed(robot, 500, 1005, without={"top"})
    assert [e["joints"][0, 0] for e in Dataset(tmp_path)] == [0, 500]
    with pytest.raises(SchemaError, match="has 30 steps a second"):
        SensorRecorder(tmp_path, fps=30)


def test_a_sensor_that_begins_after_the_first_rows_must_be_optional(tmp_path):
    with SensorRecorder(tmp_path, fps=10, flush_seconds=0.1) as robot:
        robot.put("action/grip", 1.0, time_ns=0)  # It holds from before the take.
        robot.put("instruction", "open", time_ns=0)
        robot.start()
        feed(robot, 1000, 5000, without={"top", "action"})
        wait_for(lambda: stored_steps(tmp_path))
        with pytest.raises(SchemaError, match="wrist began after.*rules="):
            robot.put("wrist", 1.0, time_ns=5000 * MS)
        robot.put("info/pedal", True, time_ns=5000 * MS)
        feed(robot, 5000, 5505, without={"top", "action"})
    (rows,) = Dataset(tmp_path)
    assert rows["info/pedal"].tolist() == [False] * 40 + [True] * 6
    assert rows["action/grip"][1:].all() and set(rows["instruction"]) == {"open"}


def test_calls_out_of_order_say_what_to_do(tmp_path):
    with SensorRecorder(tmp_path, fps=10) as robot:
        for call in (robot.stop, robot.discard):
            with pytest.raises(UsageError, match="needs a running take"):
                call()
        robot.start()
        with pytest.raises(UsageError, match="has a take running"):
            robot.start()
    with pytest.raises(UsageError, match="is closed"):
        robot.start()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "least"), [("SIGKILL", 89), ("SIGTERM", 100), ("SIGINT", 100)])
def test_a_take_outlives_the_end_of_its_process(tmp_path, name, least):
    script = f"""
import collector, time
robot = collector.SensorRecorder({str(tmp_path)!r}, "parquet", fps=10, flush_seconds=0.1)
robot.start()
for row in range(101):
    robot.put("joints", row, time_ns=row * 10**8)
print(flush=True)
time.sleep(100)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        wait_for(lambda: stored_steps(tmp_path) >= 89)
        process.send_signal(getattr(signal, name))
    assert Dataset(tmp_path)[0]["joints"].tolist() == list(range(least + 1))


@pytest.mark.parametrize(
    ("rules", "expected"),
    [({}, {3: 2, 35: 3, 60: 5}), ({"reward": "latest"}, {t: 2 + (t >= 35) for t in range(3, 61)})],
)
def test_a_reward_counts_once_also_if_it_comes_after_the_last_row(tmp_path, rules, expected):
    with SensorRecorder(tmp_path, "parquet", fps=10, rules=rules, flush_seconds=0.1) as robot:
        robot.start()
        for start, stop, reward in [(0, 250, 2.0), (250, 3500, 3.0), (3500, 6050, 5.0)]:
            feed(robot, start, stop, without=["top"])
            robot.put("reward", reward, time_ns=stop * MS)
            if stop == 3500:
                wait_for(lambda: stored_steps(tmp_path))
        robot.stop()
    rewards = Dataset(tmp_path)[0]["reward"]
    assert {row: rewards[row] for row in np.flatnonzero(rewards)} == expected
