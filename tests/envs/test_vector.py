import multiprocessing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from collector.envs import ActionRepeat, make, make_vector
from collector.errors import UsageError


@pytest.mark.parametrize("processes", [False, True])
def test_environment_i_is_seeded_with_seed_times_n_plus_i(processes):
    children = set(multiprocessing.active_children())
    envs = make_vector("CartPole-v1", 2, seed=5, processes=processes, max_steps=9)
    singles = [make("CartPole-v1") for _ in range(2)]
    assert envs.seeds == [10, 11] and envs.spec.id == "CartPole-v1"
    assert envs.recipe == {"descriptor": "CartPole-v1", "options": {"max_steps": 9}}
    assert_array_equal(envs.reset()[0], [e.reset(seed=10 + i)[0] for i, e in enumerate(singles)])
    assert_array_equal(envs.reset()[0], [env.reset()[0] for env in singles])
    assert_array_equal(envs.reset(seed=3)[0][1], singles[1].reset(seed=4)[0])
    envs.close()
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("processes", [False, True])
def test_the_final_observation_survives_a_reused_buffer(Counter, processes):
    envs = make_vector(
        "CartPole-v1", 1, processes=processes, autoreset_mode="same_step", wrap=lambda _: Counter(2)
    )
    envs.reset()
    envs.step(np.zeros(1, int))
    observation, *_, info = envs.step(np.zeros(1, int))
    envs.close()
    assert observation["t"] == 0 and info["final_obs"][0]["t"] == 2


def test_wrapped_environments_claim_no_recipe():
    assert not hasattr(make_vector("CartPole-v1", 1, wrap=lambda e: ActionRepeat(e, 2)), "recipe")


def test_dm_control_renders_in_subprocesses_as_it_does_here():
    pytest.importorskip("dm_control")
    with make("dmc:pendulum-swingup", size=16) as env:
        expected = env.reset(seed=3)[0]["image"]
    envs = make_vector("dmc:pendulum-swingup", 1, seed=3, processes=True, size=16)
    assert_array_equal(envs.reset()[0]["image"][0], expected)
    envs.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 1, "seed": -1}, "seed must be"),
        ({"n": 1, "autoreset_mode": "never"}, "same_step"),
        ({"n": 1, "processes": True, "pixel": True}, "Did you mean 'pixels'"),
        ({"n": 1, "processes": True, "start_method": "clone"}, "start_method"),
        ({"n": 1, "wrap": lambda env: None}, "wrap must return"),
    ],
)
def test_mistakes_say_what_to_do(arguments, message):
    with pytest.raises(UsageError, match=message):
        make_vector("CartPole-v1", **arguments)
