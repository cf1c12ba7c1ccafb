import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_allclose, assert_array_equal

from collector.envs import Normalize, PixelObservations, make, make_vector
from collector.errors import NotFoundError, SchemaError, UsageError


def test_values_are_those_of_gymnasiums_wrappers():
    from gymnasium.wrappers import NormalizeObservation, NormalizeReward

    ours = Normalize(make("Pendulum-v1"), clip=None)
    theirs = NormalizeReward(NormalizeObservation(make("Pendulum-v1")))
    ours.reset(seed=0), theirs.reset(seed=0), ours.action_space.seed(0)
    for _ in range(100):
        action = ours.action_space.sample()
        found, expected = ours.step(action), theirs.step(action)
        assert_allclose(found[0], expected[0], atol=1e-3)
        assert_allclose(found[1], expected[1])


def test_statistics_go_frozen_from_training_to_evaluation_on_mujoco(tmp_path, play):
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    train = Normalize(make_vector("Hopper-v5", 2, seed=0))
    train.reset()
    seen = np.array([train.step(train.action_space.sample())[0] for _ in range(300)])
    assert np.abs(seen[150:].mean((0, 1))).max() < 0.6
    assert_allclose(seen[150:].std((0, 1)), 1, atol=0.5)
    train.save(tmp_path / "run" / "stats")
    train.frozen = True
    evaluation = Normalize.load(make("Hopper-v5"), tmp_path / "run" / "stats")
    assert play(evaluation, 1) == play(evaluation, 1)
    assert_array_equal(evaluation.reset(seed=4)[0], train.reset(seed=4)[0][0], strict=True)
    assert evaluation.step(np.ones(3))[1] == train.step(np.ones((2, 3)))[1][0]
    scores = Normalize.load(make("Hopper-v5"), tmp_path / "run" / "stats", rewards=False)
    assert play(scores, 1)[1][1] == play(make("Hopper-v5"), 1)[1][1]
    resumed = Normalize.load(make("Hopper-v5"), tmp_path / "run" / "stats", frozen=False)
    assert play(resumed, 1) != play(evaluation, 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_learns_from_each_real_row_once(Counter, mode, tmp_path):
    def wrap(_):
        return PixelObservations(Counter(2), 4)

    envs = Normalize(make_vector("CartPole-v1", 1, autoreset_mode=mode, wrap=wrap), gamma=0.5)
    envs.reset()
    for _ in range(2):
        assert envs.step([0])[0]["image"].max() == 40
        *_, terminated, _, info = envs.step([0])
        if mode == AutoresetMode.NEXT_STEP:
            envs.step([0])
        elif mode == AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": terminated})
        else:
            assert_allclose(info["final_obs"][0]["t"], 1.5**0.5, rtol=1e-3)
    envs.save(tmp_path / "stats.npz")
    with np.load(tmp_path / "stats.npz") as saved:
        assert_allclose(saved["observation/t/mean"], np.mean([0, 1, 2, 0, 1, 2, 0]), rtol=1e-3)
        assert_allclose(saved["return/var"], np.var([10, 25, 10, 25]), rtol=1e-3)


def test_bad_files_and_values_are_refused(Counter, tmp_path):
    path = tmp_path / "stats.npz"
    with pytest.raises(NotFoundError, match="stats.npz"):
        Normalize.load(Counter(), path)
    Normalize(make("CartPole-v1")).save(path)
    with pytest.raises(SchemaError, match=r"\(4,\).*\(3,\)"):
        Normalize.load(make("Pendulum-v1"), path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match="not a file that"):
        Normalize.load(Counter(), path)
    env = Normalize(Counter())
    env.unwrapped.t = np.nan
    with pytest.raises(SchemaError, match="observation t is not finite"):
        env.step(0)
