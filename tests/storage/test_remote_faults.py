"""Servers that are busy, slow, cut off or away."""

import gc
import os
import subprocess
import sys
import threading
import time
import warnings

import h5py
import pytest
import s3_server
from toys import Counter, assert_same, make_episode, marks, play

import collector
from collector.errors import CollectorWarning, StorageError
from collector.storage import remote, retries
from collector.storage.locate import locate
from collector.write import publisher

pytest_plugins = ["s3_fixtures"]
DATA = bytes(range(256)) * 2000
FAULTS = [500, 503, 429, "drop", "hang", "cut reply", "lose reply"]


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.005)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.1)


def impatient(proxy, **more):
    timeouts = {"connect_timeout": 1, "read_timeout": 1}
    return {**proxy.options, "config_kwargs": timeouts, "retry_seconds": 60, **more}


@pytest.mark.filterwarnings("ignore::collector.errors.CollectorWarning")
@pytest.mark.parametrize("through_s3fs", [False, True])
def test_reads_and_listings_outlast_every_fault(s3, s3_url, s3_proxy, through_s3fs):
    s3.put(f"{s3_url}/file", DATA)
    folder = locate(s3_url, impatient(s3_proxy, requester_pays=through_s3fs))
    left = s3_proxy.fail(*FAULTS)
    assert (folder.read("file", 7, 400_000), left) == (DATA[7:400_007], [])
    left = s3_proxy.fail(502, "cut reply")
    assert (folder.tail("file", 100), left) == ((DATA[-100:], len(DATA)), [])
    left = s3_proxy.fail(503, "drop", "cut reply")
    assert (folder.names(), left) == (["file"], [])


@pytest.mark.filterwarnings("ignore::collector.errors.CollectorWarning")
def test_a_shard_appears_whole_and_once_with_no_rename(s3, s3_url, s3_proxy, format):
    faults, seen = ["cut upload", 500, "hang", "drop", "lose reply"], []

    def fault(request):
        if request.method == "PUT" and faults:
            seen.extend(s3.keys(s3_url))
            return faults.pop(0)

    s3_proxy.fault = fault
    with collector.Writer(s3_url, format, storage_options=impatient(s3_proxy)) as writer:
        writer.write(make_episode())
    assert (faults, seen) == ([], [])
    (key,) = s3.keys(s3_url)
    writes = [request for request in s3_proxy.requests if request.method != "GET"]
    assert {(r.method, r.path.rpartition("/")[2]) for r in writes} == {("PUT", key)}
    (episode,) = collector.Dataset(s3_url, storage_options=s3.options)
    assert_same(episode, make_episode())


def test_pauses_grow_and_a_reader_gives_up(s3, s3_url, s3_proxy, monkeypatch):
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 5.0)
    folder = locate(s3_url, {**s3_proxy.options, "retry_seconds": 1})
    s3_proxy.fault = lambda request: 503
    with pytest.raises(StorageError, match=r"/file: .*status 503.*retry_seconds"):
        folder.read("file", 0, 1)
    assert 3 <= len(s3_proxy.requests) <= 11  # Pauses that stayed at 5 ms would allow hundreds.


def test_a_refusal_is_not_retried(s3_url, s3_proxy):
    with pytest.raises(StorageError, match="Check the keys"):
        collector.Writer(s3_url, storage_options={**s3_proxy.options, "secret": "not the secret"})
    assert len(s3_proxy.requests) == 1


def test_an_endpoint_that_never_answered_fails_a_writer_too(s3_url, s3_proxy, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PATIENCE", 0.1)
    s3_proxy.fault = lambda request: "drop"
    with pytest.raises(StorageError, match="Check the endpoint"):
        collector.Writer(s3_url, storage_options=s3_proxy.options)


def test_skipping_damage_does_not_skip_an_outage(s3, s3_url, s3_proxy):
    with collector.Writer(s3_url, storage_options=s3.options) as writer:
        writer.write(make_episode())
    s3_proxy.fault = lambda request: 503 if request.path.endswith(".npz") else None
    options = {**s3_proxy.options, "retry_seconds": 0}
    with pytest.raises(StorageError, match="503"):
        collector.Dataset(s3_url, on_error="skip", storage_options=options)


def test_recording_waits_for_the_server_in_bounded_memory(
    s3, s3_url, s3_proxy, format, monkeypatch
):
    monkeypatch.setattr(retries, "REPORT_AFTER", 0.3)
    monkeypatch.setattr(remote, "READ_PATIENCE", 0.0)
    monkeypatch.setattr(remote, "FIRST_PATIENCE", 0.0)
    monkeypatch.setattr(publisher, "QUEUE_BYTES", 100_000)  # Three episodes.
    options = {"shard_bytes": 60_000, "storage_options": s3_proxy.options}
    writer, written = collector.Writer(s3_url, format, **options), []

    def record():
        for mark in range(1, 20):
            writer.write(make_episode(mark=mark))
            written.append(mark)

    writer.write(make_episode())
    writer.flush()
    recording = threading.Thread(target=record)
    with warnings.catch_warnings(record=True) as reports:
        warnings.simplefilter("always", CollectorWarning)
        s3_proxy.stop()
        try:
            recording.start()
            while not reports and recording.is_alive():
                time.sleep(0.02)
            time.sleep(0.3)
            held = len(written)
        finally:
            s3_proxy.start()
        recording.join()
        writer.close()
    assert 1 <= held <= 7
    waiting, back = (str(r.message) for r in reports if r.category is CollectorWarning)
    assert waiting.startswith(f"Waiting for {s3_url}") and "answers again" in back
    assert marks(collector.Dataset(s3_url, storage_options=s3.options)) == list(range(20))


def test_a_writer_with_a_limit_keeps_its_episodes_for_the_next_flush(s3, s3_url, s3_proxy):
    writer = collector.Writer(s3_url, storage_options={**s3_proxy.options, "retry_seconds": 0})
    writer.write(make_episode())
    s3_proxy.fault = lambda request: 503
    with pytest.raises(StorageError, match="Cannot write"):
        writer.flush()
    s3_proxy.fail()
    writer.close()
    assert marks(collector.Dataset(s3_url, storage_options=s3.options)) == [0]


def test_no_episode_is_lost_when_the_server_is_killed_and_restarted(s3, tmp_path):
    url = f"s3://{s3_server.BUCKET}/run"
    with s3_server.Server(tmp_path) as server:
        env = collector.CollectDataset(Counter(), url, "parquet", storage_options=server.options)
        with pytest.warns(CollectorWarning) as reports, env:
            play(env, seed=0)
            env.flush()
            server.stop()
            restart = threading.Timer(2.5, server.start)
            restart.start()
            try:
                for seed in range(1, 30):
                    play(env, seed=seed)
                env.flush()
            finally:
                restart.join()
        assert any("Waiting for" in str(report.message) for report in reports)
        data = collector.Dataset(url, storage_options=server.options)
        assert [record.seed for record in data.records] == list(range(30))
        assert collector.verify(url, storage_options=server.options).ok


def test_h5py_reads_while_its_garbage_waits_to_be_collected(s3, s3_url, s3_proxy, tmp_path):
    """h5py holds its lock during a read, and another thread needs it to free h5py's objects."""
    with h5py.File(tmp_path / "file.h5", "w") as file:
        file["values"] = memoryview(DATA * 2)
    s3.upload(tmp_path, s3_url)
    folder = locate(s3_url, impatient(s3_proxy, retry_seconds=0))
    with folder.open("file.h5") as raw, h5py.File(raw) as file:
        values = file["values"]
        gc.collect()
        garbage = [file["values"]]
        garbage.append(garbage)
        del garbage
        # So many new objects set off the collector, on the thread that the read waits for.
        s3_proxy.fault = lambda request: [[] for _ in range(50_000)] and None
        assert values[600_000] == (DATA * 2)[600_000]
    assert gc.isenabled()


def test_exit_without_close_publishes_and_prints_nothing(s3, s3_url):
    """By name, since looking a host up needs a thread, which an exiting Python refuses."""
    options = {**s3.options, "endpoint_url": f"http://localhost:{s3.port}"}
    options["config_kwargs"] = {"connector_args": {"use_dns_cache": False, "force_close": True}}
    options["config_kwargs"]["connector_args"]["keepalive_timeout"] = None
    script = (
        "import collector, toys\n"
        f"writer = collector.Writer({s3_url!r}, flush_seconds=99, storage_options={options!r})\n"
        "writer.write(toys.make_episode(400))\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=os.path.dirname(s3_server.__file__),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert marks(collector.Dataset(s3_url, storage_options=s3.options)) == [0]
