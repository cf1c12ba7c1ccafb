import numpy as np
import pytest
from loading import assert_distribution, fill
from numpy.testing import assert_allclose, assert_array_equal

import collector
from collector import SchemaError, SequenceLoader, UsageError, transforms
from collector.samplers import Goals
from collector.transforms import RandomCrop, RandomShift, RelativeActions


def pictures(*shape):
    """Every pixel of a window differs, and its goal is its first row."""
    images = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), (2000, *shape))
    return {"image": images, "goal/image": images[:, 0], "goal/distance": np.zeros(2000, int)}


@pytest.mark.parametrize(
    "shape, first", [((2, 5, 6, 3), False), ((2, 5, 6), False), ((2, 3, 5, 6), True)]
)
def test_a_shift_is_edge_padding_and_one_crop_for_a_window_and_its_goals(shape, first):
    batch, axis = pictures(*shape), 2 if first else 1
    found = RandomShift(pad=2, channels_first=first)(batch, np.random.default_rng(0))
    widths = [(2, 2) if at in (axis, axis + 1) else (0, 0) for at in range(len(shape))]
    padded = np.pad(batch["image"][0], widths, "edge")
    crops = {
        padded.take(range(y, y + 5), axis).take(range(x, x + 6), axis + 1).tobytes(): 1
        for y in range(5)
        for x in range(5)
    }
    assert_distribution([window.tobytes() for window in found["image"]], crops)
    assert_array_equal(found["goal/image"], found["image"][:, 0])


def test_a_crop_is_anywhere_or_in_the_centre():
    batch = pictures(2, 5, 6, 3)
    whole = batch["image"][0]
    found = RandomCrop(size=(3, 2))(batch, np.random.default_rng(0))
    crops = {whole[:, y : y + 3, x : x + 2].tobytes(): 1 for y in range(3) for x in range(5)}
    assert_distribution([window.tobytes() for window in found["image"]], crops)
    assert_array_equal(found["goal/image"], found["image"][:, 0])
    assert (RandomCrop(size=(3, 2), random=False)(batch)["image"] == whole[:, 1:4, 2:4]).all()
    assert RandomShift(pad=50)(batch)["image"].shape == batch["image"].shape
    with pytest.raises(SchemaError, match="cannot cut"):
        RandomCrop(size=6)(batch)
    with pytest.raises(SchemaError, match="channels_first=True"):
        RandomShift()({"image": np.zeros((1, 1, 3, 32, 32))})


def test_actions_are_relative_to_the_first_real_state():
    states = np.array([[[0, 0, 0], [1, 2, 3], [4, 5, 6]]], np.float32)
    actions = np.array([[[0, 0], [0, 0], [10, 1]]], np.float32)
    flags = {"mask": np.array([[False, True, True]]), "is_first": np.array([[False, True, False]])}
    batch, relative = (
        {"observ": states, "action": actions, **flags},
        RelativeActions(dims=[0], state_dims=[2]),
    )
    assert relative(batch)["action"].tolist() == [[[0, 0], [0, 0], [7, 1]]]
    assert_array_equal(relative.inverse(relative(batch))["action"], actions, strict=True)
    chunk = {"observ": states, "action": actions[:, 2:]}
    assert RelativeActions(dims=range(2), row=-1)(chunk)["action"].tolist() == [[[6, -4]]]
    with pytest.raises(SchemaError, match="state_dims="):
        RelativeActions()(batch)


def test_transforms_treat_goals_as_they_treat_the_window(tmp_path):
    data = collector.Dataset(fill(tmp_path, [9, 7], pixels=True))
    steps = [
        transforms.Normalize(data.statistics(["observ"])),
        RandomShift(),
        transforms.PreprocessImages(noise=False),
        transforms.ChannelsFirst(),
        transforms.ShiftActions(trim=True),
    ]
    goals = {"goal": Goals(["image", "observ"], current=1)}
    batch = next(SequenceLoader(data, 32, 2, goals=goals, pad="after", transform=steps))
    assert batch["goal/image"].shape == (32, 3, 20, 20)
    for name in ("image", "observ"):
        assert_array_equal(batch[f"goal/{name}"], batch[name][:, 0], strict=True)


@pytest.mark.parametrize("rows", [{"offsets": {"action": [1]}}, {"frame_skip": 2, "length": 2}])
def test_transforms_know_which_actions_are_real_in_rows_of_their_own(tmp_path, rows):
    with collector.Writer(tmp_path) as writer:
        writer.write({"observ": np.arange(4), "action": [0, 0, 1, 2], "reward": [0, 0, 1, 2.0]})

    def sample(*steps):
        return next(SequenceLoader(tmp_path, 20, transform=steps, seed=0, **rows))

    normalize = transforms.Normalize(collector.Dataset(tmp_path).statistics(["reward"]))
    plain, found = sample(), sample(transforms.OneHotActions(3), normalize)
    real = np.ones((20, 1), bool) if "offsets" in rows else plain["observ"][..., None] + [-1, 0] > 0
    assert_array_equal(found["action"], np.eye(3)[plain["action"]] * real[..., None])
    if "frame_skip" in rows:
        scaled = (plain["reward"] - 1) / (2 / 3) ** 0.5
        assert_allclose(found["reward"], scaled * real[..., -1], rtol=1e-6)
    with pytest.raises(UsageError, match="offsets or frame_skip"):
        sample(transforms.ShiftActions())


def test_text_that_comes_as_objects_is_cleared_to_empty_text():
    batch = {"action": np.array([["", "a" * 9, "b"]], object), "is_first": np.eye(1, 3, dtype=bool)}
    assert transforms.ShiftActions()(batch)["action"].tolist() == [["a" * 9, "b", ""]]
