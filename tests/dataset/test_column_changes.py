"""`rename=`, `resize=` and `widen=`: unlike robots in one loader."""

import gymnasium
import numpy as np
import pytest

import collector


@pytest.fixture
def robots(tmp_path):
    for name, camera, side, joints in (("a", "top", 16, 3), ("b", "image", 32, 5)):
        space = gymnasium.spaces.Box(1, 2, (joints,))
        with collector.Writer(tmp_path / name, "parquet", action_space=space) as writer:
            action = np.arange(4.0)[:, None].repeat(joints, 1)
            image = np.full((4, side, side, 3), joints, np.uint8)
            writer.write(
                {camera: image, "arm": {"x": range(4)}, "action": action, "reward": [0] * 4}
            )
    return tmp_path / "a", tmp_path / "b"


def test_unlike_robots_mix_in_one_loader(robots):
    alike = {"resize": {"image": (8, 12)}, "widen": {"action": 5}}
    a = collector.Dataset(robots[0], rename={"top": "image"}, **alike)
    b = collector.Dataset(robots[1], **alike)
    batch = next(collector.SequenceLoader([a, b], 2, 4, weights=[1, 1]))
    assert batch["action"][:, 3].tolist() == [[3, 3, 3, 0, 0], [3] * 5]
    assert batch["image"].shape == (2, 4, 8, 12, 3)
    assert [np.unique(frames).tolist() for frames in batch["image"]] == [[3], [5]]
    assert a.schema.action_space.contains(np.float32([1, 2, 1, 0, 0]))


def test_each_error_names_the_argument_that_reconciles(robots):
    options = {}
    for key, value, advice in (
        ("widen", {"action": 5}, "widen={'action': 5}"),
        ("rename", {"top": "image"}, "rename="),
        ("resize", {"image": (16, 16)}, "resize={'image': "),
    ):
        with pytest.raises(collector.SchemaError) as refusal:
            collector.Dataset(robots, **options)
        assert advice in str(refusal.value)
        options[key] = value
    assert len(collector.Dataset(robots, **options)) == 2


def test_a_changed_dataset_converts_as_it_is_shown(robots, tmp_path):
    data = collector.Dataset(robots[0], rename={"arm": "left"}, widen={"left/x": 2, "action": 4})
    collector.convert(data, tmp_path / "out")
    copy = collector.Dataset(tmp_path / "out")
    assert copy[0]["left/x"].tolist() == [[0, 0], [1, 0], [2, 0], [3, 0]]
    assert copy.schema.action_space.shape == (4,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"tpo": "image"}}, "rename names 'tpo'"),
        ({"rename": {"top": "image"}, "resize": {"top": 8}}, "rename applies first"),
        ({"rename": {"top": "reward"}}, "Two columns are named 'reward'"),
        ({"rename": {"is_last": "done"}}, "flag 'is_last'"),
        ({"widen": {"action": 2}}, "large enough"),
        ({"resize": {"action": 8}}, "resize names 'action', which is float32"),
        ({"resize": {"top": (8, 10**9)}}, "at most"),
        ({"resize": (8, 8)}, "must name each column"),
    ],
)
def test_changes_that_cannot_apply_are_refused(robots, options, message):
    with pytest.raises(collector.CollectorError, match=message):
        collector.Dataset(robots[0], **options)
