"""Loaders over a StepWriter or a recorder."""

import json
import pickle
import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
from loading import SAMPLERS, assert_same_batches, fill, marks, starts, take
from toys import Counter

import collector
from collector import SequenceLoader, StepWriter
from collector.samplers import Goals, Online


def row(stream, count, rows=30):
    """`observ` is `(mark, row)`, with another mark for each episode."""
    mark, at = 100 * stream + count // rows, count % rows
    values = {"observ": np.array([mark, at]), "action": np.full(2, at, np.float32)}
    return values | {"reward": np.float32(at / 2), "is_last": at == rows - 1}


def opened(folder, streams=2):
    return StepWriter(folder, "parquet", alignment="into", streams=streams, flush_seconds=600)


@pytest.mark.parametrize("sampler", [*SAMPLERS, "around", "online", Online(crosses_episodes=True)])
def test_publishing_changes_no_batch(tmp_path, sampler):
    runs = []
    for every in (1000, 17):
        with opened(tmp_path / str(every)) as writer:
            options = {
                "sampler": sampler,
                "seed": 0,
                "capacity": 90,
                "goals": {"g": Goals("observ")},
            }
            loader = SequenceLoader(writer, 3, 4, prefetch=2 * (every < 99), **options)
            runs.append([])
            for count in range(70):
                writer.add(row(0, count), 0), writer.add(row(1, count, 11), 1)
                if count % every == every - 1:
                    writer.flush(partial=count % 2 == 0)
                if count > 3:
                    runs[-1] += take(loader, 1 + 3 * (count % 9 == 0))
    assert_same_batches(*runs)
    assert all((b["reward"] == b["observ"][..., 1] / 2).all() for b in runs[0])


def test_a_stretch_is_served_as_soon_as_it_exists_with_no_file(tmp_path):
    with opened(tmp_path) as writer:
        loader = SequenceLoader(writer, 2, 8, sampler=Online(), indices=True)
        for count in range(60):
            writer.add(row(0, count), 0), writer.add(row(1, count), 1)
            if count >= 7:
                batch = next(loader)
                loader.write_back(batch, {"copy": batch["observ"]})
            if count % 30 % 8 == 7:
                at = count % 30 - 7
                assert starts([batch]) == [(count // 30, at), (100 + count // 30, at)]
        assert not list(tmp_path.glob("*.parquet"))
    batches = take(loader, 20)
    assert all(b["written/copy"][b["step"] < 24].all() for b in batches)
    assert all((b["copy"] == b["observ"])[b["written/copy"]].all() for b in batches)


def test_a_loader_waits_for_another_thread_and_sees_the_folder_too(tmp_path):
    with (
        opened(fill(tmp_path / "old", [9], first=77), 1) as old,
        opened(tmp_path / "new", 1) as new,
    ):
        loader = SequenceLoader([old, new], 8, 5, weights=[1, 3], sampler="online")
        thread = threading.Thread(target=lambda: [new.add(row(0, n)) for n in range(900)])
        thread.start()
        batches = [next(loader)]
        while thread.is_alive():
            batches.append(next(loader))
        batches += take(loader, 31)
    assert set(starts(batches)) >= {(mark, at) for mark in range(30) for at in range(0, 30, 5)}
    assert 77 in marks(batches) and all(
        (np.diff(b["observ"], axis=1) == [0, 1]).all() for b in batches
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_state_resumes_over_a_new_writer(tmp_path, seed):
    with opened(tmp_path) as writer:
        loader = SequenceLoader(writer, 2, 4, sampler="online", seed=seed)
        for count in range(45):
            writer.add(row(0, count), 0)
        take(loader, 2)
        writer.flush(partial=True)
        state, expected = json.loads(json.dumps(loader.state_dict())), take(loader, 6)
    for batch in expected:  # Closing ended the running episode at its newest row.
        batch["is_last"] |= (batch["observ"] == [1, 14]).all(-1)
    with opened(tmp_path) as writer:
        resumed = SequenceLoader(writer, 2, 4, sampler="online", seed=seed)
        resumed.load_state_dict(state)
        assert_same_batches(take(resumed, 6), expected)
        for count in range(4):
            writer.add(row(1, count), 1)
        assert starts([next(resumed)])[0] == (100, 0)


def test_a_loader_over_a_recorder_sees_each_step(tmp_path):
    with collector.CollectDataset(Counter(50), tmp_path, flush_seconds=600) as env:
        loader = SequenceLoader(env, 300, offsets={"action": [1]}, seed=0, timeout=0.01)
        with pytest.raises(collector.TimedOutError):
            next(loader)
        env.reset()
        for steps in range(1, 6):
            env.step(steps)
            batch = next(loader)
            assert set(batch["observ"].flat) == set(range(steps))
            assert (batch["action"] == batch["observ"] + 1).all()


def test_the_replay_for_dreamer_v3_returns_its_rows_and_takes_updates(tmp_path):
    make = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dreamerv3_replay.py"))[
        "Replay"
    ]
    replay = make(5, directory=tmp_path, online=True, streams=1)
    for count in range(20):
        more = {"is_first": count % 10 == 0, "is_terminal": False, "log/x": 1, "latent": -1}
        replay.add(row(0, count, 10) | more)
    batch = replay.sample(4)
    assert len(replay) == 20 and starts([batch]) == [(0, 0), (0, 5), (1, 0), (1, 5)]
    assert (batch["action"][:, :-1, 0] == batch["observ"][:, :-1, 1]).all()
    replay.update({"stepid": batch["stepid"], "latent": batch["observ"].sum(2)})
    again = replay.sample(4)
    assert again.keys() == batch.keys() and (again["latent"] == again["observ"].sum(2)).all()
    replay.save()
    assert collector.Dataset(tmp_path).steps == 18


@pytest.mark.parametrize("early", [True, False])
def test_a_loader_over_a_writer_sees_each_episode_at_once_and_after_publishing(tmp_path, early):
    def episode(mark):
        observ = np.stack([np.full(9, mark), np.arange(9)], 1)
        return {"observ": observ, "action": np.arange(9), "reward": np.arange(9.0)}

    runs = []
    for flushes in (False, True):
        folder = tmp_path / str(flushes)
        with collector.Writer(folder, "parquet", flush_seconds=600, part_bytes=150) as writer:
            if not early:
                writer.write(episode(0))
            loader = SequenceLoader(writer, 8, 4, seed=0)
            if early:
                writer.write(episode(0))
            runs.append([])
            for mark in range(1, 6):
                writer.write(episode(mark))
                assert (len(writer.dataset), writer.dataset.steps) == (mark + 1, 8 * (mark + 1))
                assert writer.dataset.records[mark].total_reward == 36
                if flushes:
                    writer.flush()
                runs[-1] += take(loader, 3)
            assert flushes or not early or not list(folder.iterdir())
            assert len(pickle.loads(pickle.dumps(writer)).dataset) == 6 * flushes or not early
    assert_same_batches(*runs)
    assert {mark for mark, _ in starts(runs[0])} == set(range(6))


def test_packed_indices_name_the_same_rows_for_write_back(tmp_path):
    pack = collector.transforms.PackIndices()
    with opened(tmp_path, 1) as writer:
        for count in range(12):
            writer.add(row(0, count, 4))
        options = {"seed": 0, "indices": True, "pad": "both"}
        plain = next(SequenceLoader(writer, 64, 3, **options))
        loader = SequenceLoader(writer, 64, 3, transform=pack, **options)
        batch = next(loader)
        assert batch["stepid"].shape == (64, 3, 20) and "episode_id" not in batch
        assert_same_batches([pack.inverse(batch)], [plain])
        rows = pack.inverse({"stepid": batch["stepid"][:, 1:]})
        loader.write_back(rows, {"copy": batch["observ"][:, 1:]})
        again = next(loader)
        assert (again["copy"] == again["observ"]).all()
    with pytest.raises(collector.SchemaError, match="hexadecimal digits, got 'mine'"):
        pack({"episode_id": np.array([["mine"]]), "step": np.array([[0]])})
    with pytest.raises(collector.SchemaError, match="20 bytes a row"):
        pack.inverse({"stepid": batch["stepid"].astype(np.float32)})
