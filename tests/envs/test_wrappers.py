import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_array_equal

from collector import envs
from collector.errors import SchemaError, UsageError


class Fixed(gymnasium.Env):
    """Always observes the same values."""

    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, reward=1.0, **values):
        self.values, self.reward = values, reward
        self.observation_space = spaces.Dict([(k, self.box(v)) for k, v in values.items()])

    @staticmethod
    def box(value):
        low, high = (0, 255) if value.dtype == np.uint8 else (-np.inf, np.inf)
        return spaces.Box(low, high, value.shape, value.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.values, {}

    def step(self, action):
        return self.values, self.reward, False, False, {"action": action}


def observed(env):
    observation, _ = env.reset()
    assert observation in env.observation_space
    return observation


def robot():
    image = np.arange(256 * 3).reshape(16, 16, 3).astype(np.uint8)
    return Fixed(b=np.array([[1.0, 2.0]]), a=np.array(3.0), image=image)


def test_keys_are_nested_selected_and_joined_in_the_order_given():
    assert list(observed(envs.ObservationDict(envs.make("CartPole-v1")))) == ["observ"]
    assert list(observed(envs.SelectObservations(robot(), ["image", "a"]))) == ["image", "a"]
    assert observed(envs.ConcatObservation(robot(), ["b", "a"])).tolist() == [1, 2, 3]
    assert observed(envs.ConcatObservation(robot(), ["a", "b"])).tolist() == [3, 1, 2]


def test_state_and_image_gives_bytes_or_floats_that_convert_back_exactly():
    image = robot().values["image"]
    plain = observed(envs.StateAndImage(robot()))
    assert plain["state"].tolist() == [1, 2, 3]
    assert_array_equal(plain["image"], image, strict=True)
    floats = envs.StateAndImage(robot(), ["a"], dtype=np.float32)
    assert_array_equal(observed(floats)["image"], image / np.float32(255), strict=True)
    assert_array_equal(observed(envs.StateAndImage(floats))["image"], image, strict=True)


def test_process_observation_works_out_the_space():
    def build(func, space=None):
        return envs.ProcessObservation(envs.make("Pendulum-v1"), func, space)

    assert build(lambda x: -2 * x[2:]).observation_space == spaces.Box(-16, 16, (1,))
    assert not build(np.square).observation_space.is_bounded()
    assert observed(build(lambda x: {"speed": x[2], "up": x[0] > 0}))["up"] in (True, False)
    assert build(np.abs, lambda old: spaces.Box(0, old.high)).observation_space.high[2] == 8
    with pytest.raises(UsageError, match="space="):
        build(lambda x: x["missing"])


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 40), ("float32", np.float32(40) / 255)])
def test_pixels_show_the_state_that_they_come_with(Counter, dtype, value):
    env = envs.PixelObservations(Counter(), (8, 12), dtype)
    assert not observed(env)["image"].any()
    observation = env.step(0)[0]
    assert observation["t"] == 1
    assert_array_equal(observation["image"], np.full((8, 12, 3), value, dtype), strict=True)


def test_render_can_come_from_the_observation_or_from_a_function():
    env = envs.ObservationToRender(envs.StateAndImage(robot(), dtype="float32"))
    with pytest.raises(UsageError, match="reset"):
        env.render()
    env.reset()
    assert_array_equal(env.render(), robot().values["image"], strict=True)
    env = envs.OverwriteRender(robot(), lambda inner: np.full((2, 2), inner.reward))
    assert_array_equal(observed(envs.PixelObservations(env, 4, key="view"))["view"], 255)


def test_number_frames_marks_each_step_and_spares_the_original():
    grey = {"image": (64, 64, 3), "stack": (4, 84, 84)}
    inner = Fixed(**{key: np.full(shape, 99, np.uint8) for key, shape in grey.items()})
    env = envs.NumberFrames(envs.ObservationToRender(inner))
    seen = [observed(env)] + [env.step(0)[0] for _ in range(11)]
    assert_array_equal(env.render(), seen[-1]["image"])
    for key in grey:
        assert len({observation[key].tobytes() for observation in seen}) == 12
        assert_array_equal(observed(env)[key], seen[0][key])
        assert_array_equal(inner.values[key], 99)
    assert_array_equal(seen[-1]["image"][16:], 99)


def test_action_repeat_sums_rewards_and_stops_at_the_end(Counter):
    env = envs.ActionRepeat(Counter(3), 2)
    env.reset()
    assert env.step(1)[1:] == (30, False, False, {"t": 2})
    assert env.step(2)[1:] == (30, True, False, {"t": 3})
    assert env.unwrapped.actions == [1, 1, 2]


def test_normalize_actions_leaves_unbounded_dimensions_alone(Counter):
    box = spaces.Box(np.array([0, -np.inf, 2, 5]), np.array([10, np.inf, np.inf, 5]), dtype=float)
    env = envs.NormalizeActions(Counter(actions=box))
    assert env.action_space.low.tolist() == [-1, -np.inf, 2, -1]
    for action in ([-1, -70, 9, 0], [0.5, 70, 2, 1], [3, 0, 3, -1]):
        env.step(action)
    assert_array_equal(env.unwrapped.actions, [[0, -70, 9, 5], [7.5, 70, 2, 5], [10, 0, 3, 5]])
    with pytest.raises(UsageError, match="shape"):
        env.step([0.0])


def test_pad_actions_gives_every_task_one_space(Counter):
    boxes = [spaces.Box(-2, 2, (1,)), spaces.Box(-1, 1, (3,))]
    small, large = (envs.PadActions(Counter(actions=box), boxes) for box in boxes)
    assert small.action_space == large.action_space
    assert small.action_space.high.tolist() == [2, 1, 1]
    for env, expected in ((small, [1.5]), (large, [1, 0.5, 0])):
        env.step(np.array([1.5, 0.5, 0], np.float32))
        assert env.unwrapped.actions[0].tolist() == expected
    env = envs.PadActions(Counter(), [spaces.Discrete(18)])
    env.step(3), env.step(17)
    assert env.action_space.n == 18 and env.unwrapped.actions == [3, 0]


@pytest.mark.parametrize(
    ("wrapper", "duration", "steps", "ending"),
    [
        (envs.MaximumDuration, 2, 2, (False, True)),
        (envs.MaximumDuration, 3, 3, (True, True)),
        (envs.MaximumDuration, 9, 3, (True, False)),
        (envs.MinimumDuration, 2, 3, (True, False)),
        (envs.MinimumDuration, 5, 5, (True, False)),
    ],
)
def test_durations(Counter, wrapper, duration, steps, ending):
    env = wrapper(Counter(3), duration)
    for _ in range(2):
        env.reset()
        flags = [env.step(0)[2:4] for _ in range(steps)]
        assert flags == [(False, False)] * (steps - 1) + [ending]


def test_32_bits_everywhere_but_in_images():
    env = envs.ConvertTo32Bit(Fixed(x=np.ones(2), n=np.array([7]), image=np.ones(2, np.uint8)))
    assert [value.dtype for value in observed(env).values()] == ["float32", "int32", "uint8"]
    _, reward, _, _, info = env.step(env.action_space.sample())
    assert (reward.dtype, env.action_space.dtype) == ("float32", "float32")
    assert info["action"].dtype == "float64"


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300, 2**40])
def test_what_32_bits_cannot_hold_is_an_error_naming_its_key(value):
    with pytest.raises(SchemaError, match="'speed' holds"):
        envs.ConvertTo32Bit(Fixed(speed=np.array([0, value]))).reset()
    with pytest.raises(SchemaError, match="reward holds nan"):
        envs.ConvertTo32Bit(Fixed(np.nan, x=np.ones(1))).step([0])


@pytest.mark.filterwarnings("ignore")
def test_a_stack_of_wrappers_passes_gymnasiums_checker_and_pickles(play):
    pytest.importorskip("pygame")
    env = envs.make("Pendulum-v1", render_mode="rgb_array")
    env = envs.NormalizeActions(envs.PadActions(env, [spaces.Box(-1, 1, (2,))]))
    env = envs.MinimumDuration(envs.MaximumDuration(envs.ActionRepeat(env, 2), 5), 3)
    env = envs.NumberFrames(envs.PixelObservations(envs.ObservationDict(env), 16))
    env = envs.Monitor(envs.ConvertTo32Bit(envs.StateAndImage(env)))
    copy = pickle.loads(pickle.dumps(env))
    check_env(env)
    assert play(copy, 0) == play(env, 0) == play(env.spec.make(), 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: envs.SelectObservations(robot(), ["c"]), r"out of \['b', 'a', 'image'\]"),
        (lambda: envs.ConcatObservation(envs.make("CartPole-v1")), "ObservationDict"),
        (lambda: envs.StateAndImage(robot(), image_key="a"), "expected an image"),
        (lambda: envs.StateAndImage(robot(), dtype="int8"), "uint8 or a float"),
        (lambda: envs.PixelObservations(robot()), "render_mode='rgb_array'"),
        (lambda: envs.PixelObservations(envs.ObservationToRender(robot())), "already has"),
        (lambda: envs.ObservationToRender(robot(), "c"), "needs an image"),
        (lambda: envs.NumberFrames(envs.make("CartPole-v1")), "no frames"),
        (lambda: envs.NormalizeActions(envs.make("CartPole-v1")), "Box of floats"),
        (lambda: envs.PadActions(robot(), [spaces.Discrete(2)]), "all Discrete"),
        (lambda: envs.ActionRepeat(robot(), 0), "at least 1"),
        (lambda: envs.Monitor("CartPole-v1"), "goes around"),
    ],
)
def test_mistakes_are_refused_when_the_wrapper_is_built(build, message):
    with pytest.raises(UsageError, match=message):
        build()
