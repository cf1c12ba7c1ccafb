"""Datasets over a writer that is still taking rows."""

import gc
import pickle
import shutil
import threading
import time

import numpy as np
import pytest
from recorders import KINDS, Player
from toys import Counter

import collector
from collector import Dataset, SequenceLoader, StepWriter, UsageError
from collector.write import live, live_store


def contents(data):
    return {
        record.id: (record, {name: rows.tolist() for name, rows in episode.items()})
        for record, episode in zip(data.records, data, strict=True)
    }


def keep_no_published_row(monkeypatch):
    monkeypatch.setattr(live, "_KEPT_SHARE", 0)
    monkeypatch.setattr(live_store, "_LEAST_CUT_ROWS", 0)


def row(stream, t, length):
    step = t % length
    return {
        "observ": np.array([stream, t]),
        "action": t + 1,
        "reward": float(step > 0),
        "is_first": step == 0,
        "is_last": step == length - 1,
        "is_terminal": False,
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"flush_seconds": 0}, {"part_bytes": 70}, {}], ids=str)
@pytest.mark.parametrize("early", [0, 5])
def test_a_recorder_shows_what_its_files_will_hold(tmp_path, monkeypatch, kind, options, early):
    keep_no_published_row(monkeypatch)
    player = Player(kind, tmp_path, "parquet", **{"flush_seconds": 3600, **options})
    player.play(early)
    data = Dataset(player.env.live_view())
    for step in range(early + 1, 12):
        player.play(1, annotate=step > 6)
        resets = step // 4 if kind == "NextStep" else 0
        assert data.steps == (step - resets) * player.width
        if step == 8:
            before = contents(data)
            player.env.flush(partial=True)
            assert contents(data) == before
    assert options or len(list(tmp_path.rglob("*.parquet"))) <= 2 * player.width
    player.env.tag(mark=1)
    shown = contents(data)
    player.env.flush(partial=True)
    assert shown == contents(data) == contents(Dataset(player.folders()))
    player.env.close()
    assert contents(data) == contents(Dataset(player.folders()))


@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_that_is_not_kept_goes(tmp_path, kind):
    player = Player(kind, tmp_path, keep_partial=False)
    data = Dataset(player.env.live_view())
    player.play(2)
    assert len(data) == player.width
    player.env.reset()
    assert len(data) == 0


@pytest.mark.filterwarnings("ignore:.*is not zero in an episode", "ignore:Skipping")
def test_publishing_changes_no_batch(tmp_path, format, monkeypatch):
    def batches(path, publish):
        options = {"alignment": "mixed", "streams": 3, "flush_seconds": 3600}
        with StepWriter(path, format, **options) as writer:
            for t in range(5):
                writer.add(row(0, t, 11), stream=0)
            with SequenceLoader(writer, 6, 4, seed=0) as loader:
                for t in range(5, 45):
                    for stream, length in enumerate([11, 7, 10**6]):
                        writer.add(row(stream, t, length), stream=stream)
                    if publish and t % 4 == 0:
                        writer.flush(partial=t % 8 == 0)
                    yield {name: rows.tolist() for name, rows in next(loader).items()}

    expected = list(batches(tmp_path / "never", False))
    assert list(batches(tmp_path / "often", True)) == expected
    keep_no_published_row(monkeypatch)
    assert list(batches(tmp_path / "dropped", True)) == expected
    windows = np.array([batch["observ"] for batch in expected])
    assert (np.diff(windows, axis=2) == [0, 1]).all()
    assert windows[-10:, ..., 1].max() > 35 and set(windows[..., 0].flat) == {0, 1, 2}


@pytest.mark.parametrize("kind", ["steps", "single"])
def test_another_thread_reads_whole_rows(tmp_path, kind):
    options = {"format": "parquet", "flush_seconds": 0.01, "part_bytes": 600}
    if kind == "steps":
        writer = StepWriter(tmp_path, alignment="into", **options)
    else:
        writer = collector.CollectDataset(Counter(40), tmp_path, **options)
    batches, done = [], threading.Event()

    def write():
        while not done.is_set():
            if kind == "single":
                writer.reset()
            for t in range(kind == "single", 41):
                if kind == "single":
                    writer.step(t)
                else:
                    writer.add({**row(0, t, 41), "observ": t, "action": t})
                time.sleep(0.0002)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        data = Dataset(writer.live_view())
        while data.steps < 8:
            time.sleep(0.001)
        with SequenceLoader(data, 8, 5) as loader:
            while len(batches) < 100 or len(data) < 6:
                batches.append(next(loader))
    finally:
        done.set()
        thread.join()
        writer.close()
    for batch in batches:
        assert (np.diff(batch["observ"]) == 1).all() and (batch["action"] == batch["observ"]).all()
    assert contents(data) == contents(Dataset(tmp_path))


def test_the_folder_shows_too_and_memory_is_given_back(tmp_path):
    with StepWriter(tmp_path, "parquet", alignment="mixed") as writer:
        for t in range(3):
            writer.add(row(0, t, 3))
    with StepWriter(tmp_path, "parquet", alignment="mixed") as writer:
        data = Dataset(writer.live_view())  # `writer.dataset` would keep the view alive.
        for t in range(5):
            writer.add(row(1, t, 3))
        writer.flush()
        assert [record.steps for record in data.records] == [2, 2, 1]
        assert len(writer._live.watched[0].store.episodes.heads) == 1
        assert len(pickle.loads(pickle.dumps(data))) == 2
        assert collector.compact(tmp_path) and data.refresh() == 0
        assert [len(episode["observ"]) for episode in data] == [3, 3, 2]
        del data
        gc.collect()
        writer.add(row(1, 5, 3))
        assert writer.dataset.steps == 6


def test_a_recorder_without_a_path_cannot_be_watched(tmp_path):
    for kind in KINDS:
        player = Player(kind, tmp_path)
        with pytest.raises(UsageError, match="path"):
            collector.SequenceLoader(type(player.env)(player.env.env, None), 1, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sampler", ["uniform", "online"])
def test_a_checkpoint_resumes_over_a_new_writer(tmp_path, sampler):
    def load(writer):
        chosen = collector.samplers.Online() if sampler == "online" else sampler
        return SequenceLoader(writer, 4, 3, sampler=chosen, seed=0)

    options = {"alignment": "mixed", "streams": 2}
    with StepWriter(tmp_path / "run", **options) as writer:
        for t in range(20):
            for stream in (0, 1):
                writer.add(row(stream, t, 7 + stream), stream=stream)
        with load(writer) as loader:
            next(loader)
            writer.flush(partial=True)
            state = loader.state_dict()
            shutil.copytree(tmp_path / "run", tmp_path / "crashed")
            expected = [next(loader)["observ"].tolist() for _ in range(5)]
    with StepWriter(tmp_path / "crashed", **options) as writer, load(writer) as loader:
        loader.load_state_dict(state)
        assert [next(loader)["observ"].tolist() for _ in range(5)] == expected
        for t in range(70, 77):
            writer.add(row(0, t, 7), stream=0)
        assert max(next(loader)["observ"].max() for _ in range(20)) > 70


@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_may_be_made_before_the_first_reset(tmp_path, kind):
    player = Player(kind, tmp_path)
    with player.env, SequenceLoader(player.env, 2, 3, timeout=5) as loader:
        player.play(2)
        assert next(loader)["observ"].tolist() == [[0, 1, 2]] * 2
