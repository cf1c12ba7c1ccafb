"""Mixtures of datasets that differ in their columns, widths and rates."""

import pickle

import numpy as np
import pytest
import robot_data
from loading import assert_same_batches, episode, fill, take

import collector
from collector import Dataset, SequenceLoader, Share
from collector.samplers import Goals
from collector.transforms import Normalize


def robot(folder, mark, fps=None, task=None, **columns):
    with collector.Writer(folder, "npz") as writer:
        writer.write(episode(30, mark) | columns, metadata={"task": task} if task else {})
    if fps:
        collector.describe(folder, fps=fps)
    return Dataset(folder)


def test_each_share_has_its_own_skip_and_transform(tmp_path):
    fast, slow = robot(tmp_path / "fast", 0, fps=30), robot(tmp_path / "slow", 1, fps=10)

    def negated(batch):
        return batch | {"reward": -batch["reward"]}

    shares = [Share(fast, weight=3, frame_skip=3), Share(slow, frame_skip=1, transform=negated)]
    batch = next(SequenceLoader(shares, 400, 2, seed=0))
    is_slow, rows = batch["observ"][:, 0, 0] == 1, batch["observ"][..., 1]
    assert 70 < is_slow.sum() < 130
    np.testing.assert_array_equal(rows[:, 1] - rows[:, 0], np.where(is_slow, 1, 3))
    np.testing.assert_array_equal(batch["reward"][:, 1] < 0, is_slow)
    steps = rows[:, 1:] + np.where(is_slow[:, None], [0, 0, 0], [-2, -1, 0])
    real = np.where(is_slow[:, None], [True, False, False], True)
    np.testing.assert_array_equal(batch["mask/action"][:, 1], real)
    np.testing.assert_array_equal(batch["action"][:, 1, :, 0], steps * real)


def test_rows_that_are_unequally_far_apart_need_a_stated_skip(tmp_path):
    fast, slow = robot(tmp_path / "fast", 0, fps=30), robot(tmp_path / "slow", 1, fps=10)
    with pytest.raises(collector.CollectorError, match="Share that states its frame_skip"):
        next(SequenceLoader([Share(fast), Share(slow)], 4, 2))
    assert len(next(SequenceLoader([Share(fast, frame_skip=3), Share(slow)], 4, 2))["reward"]) == 4


def test_a_missing_column_is_refused_or_flagged_and_stays_zero(tmp_path):
    force = np.full((30, 2), 5, np.float32) + np.arange(30, dtype=np.float32)[:, None]
    having, lacking = robot(tmp_path / "a", 0, force=force), robot(tmp_path / "b", 1)
    with pytest.raises(collector.SchemaError, match=r"no column 'force'.*missing=\"zeros\""):
        next(SequenceLoader([having, lacking], 8, 2, weights=[1, 1]))
    options = {"missing": "zeros", "transform": Normalize(having.statistics(["force"]))}
    for data in ([Share(having), Share(lacking)], [having, lacking]):
        batch = next(SequenceLoader(data, 64, 2, **options))
        has = batch["observ"][:, 0, 0] == 0
        np.testing.assert_array_equal(batch["present/force"], has, strict=True)
        assert 0 < has.sum() < 64 and not batch["force"][~has].any() and batch["force"][has].all()


def test_a_widened_column_says_which_elements_are_real(tmp_path):
    robot(tmp_path / "narrow", 0)
    wide = robot(tmp_path / "wide", 1, action=np.arange(30, dtype="f")[:, None].repeat(3, 1))
    narrow = Dataset(tmp_path / "narrow", widen={"action": 3})
    joined = Dataset([tmp_path / "narrow", tmp_path / "wide"], widen={"action": 3})
    for data in ([Share(narrow), Share(wide)], joined):
        batch = next(SequenceLoader(data, 32, 2))
        expected = np.where(batch["observ"][:, :1, 0] == 0, [True, True, False], True)
        np.testing.assert_array_equal(batch["present/action"], expected, strict=True)


def test_the_instruction_has_one_name_whatever_its_source(tmp_path):
    ours = robot(tmp_path / "ours", 0, task="stack")
    theirs = Dataset(robot_data.dataset(tmp_path / "theirs", encoding=None), mixed_fps=True)
    loader = SequenceLoader([Share(ours), Share(theirs)], 64, 2, columns=["action", "info/task"])
    assert set(next(loader)["info/task"].flat) == {"stack", *robot_data.TASKS.values()}
    collector.tag(ours, [ours.records[0].id], task="unstack")
    assert set(ours.read(0, columns=["info/task"])["info/task"]) == {"unstack"}


@pytest.mark.parametrize("sampler", ["uniform", "episodes"])
def test_a_mixture_resumes_and_pickles_and_helpers_change_nothing(tmp_path, sampler):
    one = robot(tmp_path / "a", 0, image=np.ones((30, 32, 32, 3), np.uint8))
    shares = [Share(one, frame_skip=2), Share(robot(tmp_path / "b", 1), frame_skip=1)]
    options = {"missing": "zeros", "seed": 2, "sampler": sampler}
    expected = take(SequenceLoader(shares, 5, 3, **options), 6)
    with SequenceLoader(shares, 5, 3, processes=2, **options) as loader:
        assert_same_batches(take(loader, 3), expected[:3])
        state = loader.state_dict()
    resumed = SequenceLoader(pickle.loads(pickle.dumps(shares)), 5, 3, **options)
    resumed.load_state_dict(state)
    assert_same_batches(take(resumed, 3), expected[3:])


def test_large_parts_are_joined_as_their_transforms_left_them(tmp_path):
    data = Dataset(fill(tmp_path, [40, 40], pixels=True))

    def mirrored(batch):
        return batch | {"image": batch["image"][:, :, ::-1]}

    shares = [Share(data[:1]), Share(data[1:], transform=mirrored)]
    goals = {"goal": Goals(["image"])}
    for batch in take(SequenceLoader(shares, 256, 1, goals=goals, indices=True, seed=0), 2):
        frames = np.array([episode["image"] for episode in data])
        which, row = batch["dataset_index"], batch["step"][:, 0]
        expected = frames[which, row]
        expected[which == 1] = expected[which == 1, ::-1]
        np.testing.assert_array_equal(batch["image"][:, 0], expected)
        np.testing.assert_array_equal(
            batch["goal/image"], frames[which, row + batch["goal/distance"]]
        )
