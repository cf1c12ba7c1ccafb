import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from collector.envs import DeepMindWrapper, headless, make
from collector.envs.deepmind import require_dm_control
from collector.errors import MissingDependencyError, UsageError

pytest.importorskip("dm_control")


@pytest.fixture(scope="module")
def suite():
    return require_dm_control("dm_control.suite")


def test_an_episode_equals_dm_controls_own_with_that_seed(suite):
    plain = suite.load("cartpole", "swingup", {"random": 7, "time_limit": 0.05})
    env = make("dmc:cartpole-swingup", pixels=False, time_limit=0.05)
    env.reset(seed=1)
    step = plain.reset()
    observation, info = env.reset(seed=7)
    while not step.last():
        np.testing.assert_equal(observation, dict(step.observation))
        action = env.action_space.sample()
        step = plain.step(action)
        observation, reward, terminated, truncated, info = env.step(action)
        assert (reward, terminated, truncated) == (step.reward, False, step.last())
    assert info == {"discount": 1.0}


def test_unseeded_and_huge_seeds_give_distinct_episodes(suite):
    seeds = [None, None, 5, 2**32 + 5, 2**64 + 5]
    starts = [DeepMindWrapper("cartpole-swingup").reset(seed=seed)[0] for seed in seeds]
    assert len({start["position"].tobytes() for start in starts}) == len(seeds)


def test_unlimited_actuators_are_unbounded_and_lqr_replays(play):
    first, second = DeepMindWrapper("lqr-lqr_2_1"), DeepMindWrapper("lqr-lqr_2_1")
    assert not first.action_space.is_bounded()
    assert play(first, 3) == play(second, 3)


@pytest.mark.slow
def test_the_seed_determines_the_episode_in_every_suite_task(suite, play):
    for domain, task in suite.ALL_TASKS:
        name = f"dmc:{domain}-{task}"
        with make(name, size=24) as used, make(name, size=24) as fresh:
            for seed in range(3):
                play(used, seed, 1)
            assert play(used, 9, 3) == play(fresh, 9, 3), name


def test_size_and_camera_choose_the_frame(suite):
    frames = []
    for camera in (0, "fixed", 1):
        with DeepMindWrapper(suite.load("cartpole", "balance"), (20, 30), camera) as env:
            env.reset(seed=0)
            frames.append(env.render())
    assert frames[0].shape == (20, 30, 3) and frames[0].dtype == np.uint8
    assert np.array_equal(frames[0], frames[1]) and not np.array_equal(frames[0], frames[2])
    with DeepMindWrapper("cartpole-balance", (8, 700)) as env:  # Wider than MuJoCo's buffer.
        assert env.render().shape == (8, 700, 3)


@pytest.mark.filterwarnings("ignore")
def test_gymnasiums_checker_passes():
    with make("dmc:cup-catch", size=16) as env:
        check_env(env)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("walker-wlak", {}, "Did you mean 'walker-walk'"),
        ("walker", {}, "walker-walk"),
        ("zzz", {}, "one of these domains: acrobot"),
        ("walker-walk", {"camera": 9}, "side"),
        ("walker-walk", {"speed": 9}, "speed"),
    ],
)
def test_mistakes_say_what_to_do(name, options, message):
    with pytest.raises(UsageError, match=message):
        make(f"dmc:{name}", pixels=False, **options)


RENDER = """
    from collector.envs import make
    env = make("dmc:cheetah-run", pixels={pixels})
    env.reset(seed=0)
    print(env.render().shape, env.render().std() > 5)
"""


@pytest.mark.parametrize(
    ("pixels", "environ"),
    [
        (True, {}),
        (False, {"__EGL_VENDOR_LIBRARY_FILENAMES": "none"}),  # No EGL, and a late choice.
        (True, {"MUJOCO_GL": "osmesa"}),
    ],
)
def test_renders_without_a_screen_and_exits_silently_though_never_closed(script, pixels, environ):
    done = script(RENDER.format(pixels=pixels), **environ)
    assert (done.stdout, done.stderr, done.returncode) == ("(64, 64, 3) True\n", "", 0)


def test_a_chosen_backend_that_cannot_render_is_named(script):
    done = script(RENDER.format(pixels=True), MUJOCO_GL="glfw")
    last = done.stderr.splitlines()[-1]
    assert "MissingDependencyError" in last and "MUJOCO_GL=glfw" in last and "libosmesa6" in last


def test_without_any_renderer_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(headless, "_PROBE", "raise OSError('no such library')")
    with pytest.raises(MissingDependencyError, match="libosmesa6.*osmesa: OSError: no such"):
        headless.choose_opengl()
