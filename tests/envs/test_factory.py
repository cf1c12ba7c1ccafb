import json

import gymnasium
import numpy as np
import pytest

from collector.envs import ActionRepeat, make, plugins
from collector.errors import MissingDependencyError, UsageError

RECIPES = [
    ("CartPole-v1", {}, "gymnasium"),
    ("Pendulum-v1", {"pixels": True, "size": [24, 32], "action_repeat": 2}, "pygame"),
    ("dmc:reacher-easy", {"size": 16, "action_repeat": 2, "max_steps": 4}, "dm_env"),
    ("atari:Breakout", {"repeat_action_probability": 0.5, "max_steps": 40}, "ale_py"),
    ("gymnasium.envs.classic_control:PendulumEnv", {"g": 3.0}, "gymnasium"),
    ("InvertedPendulum-v5", {"pixels": True, "size": 16}, "mujoco imageio"),
]


@pytest.mark.parametrize(("descriptor", "options", "needs"), RECIPES)
def test_recipe_and_seed_determine_the_episode_whatever_came_before(
    descriptor, options, needs, play
):
    for module in needs.split():
        pytest.importorskip(module)
    with make(descriptor, **options) as env:
        assert env.get_wrapper_attr("recipe") == {"descriptor": descriptor, "options": options}
        recipe = json.loads(json.dumps(env.recipe))
        other = play(env, 1, 17)
        with make(recipe["descriptor"], **recipe["options"]) as again:
            assert play(env, 2, 40) == play(again, 2, 40) != other
        spec = gymnasium.envs.registration.EnvSpec.from_json(env.spec.to_json())
        with gymnasium.make(spec) as rebuilt:
            assert play(rebuilt, 1, 17) == other


def test_a_further_wrapper_can_be_told_from_what_make_returned():
    env = make("CartPole-v1", size=None, pixels=None)
    assert vars(env)["recipe"]["options"] == {}
    assert "recipe" not in vars(ActionRepeat(env, 2))


def test_max_steps_counts_repeated_steps_as_one(module):
    env = make("toys:Counter", length=100, action_repeat=3, max_steps=2)
    env.reset()
    assert env.step(0)[1:4] == (60, False, False)
    assert env.step(0)[1:4] == (150, False, True)


def test_pixels_need_no_screen_and_print_nothing(script):
    pytest.importorskip("pygame")
    done = script("""
        import sys
        from collector.envs import make
        heavy = {"torch", "dm_control", "ale_py", "av", "cv2", "pygame", "h5py", "pyarrow"}
        print(sorted(heavy & set(sys.modules)))
        observation, _ = make("CartPole-v1", pixels=True).reset(seed=0)
        print(list(observation), observation["image"].shape, observation["image"].std() > 5)
    """)
    assert (done.stdout, done.stderr) == ("[]\n['state', 'image'] (64, 64, 3) True\n", "")


def test_plugins_are_imported_when_an_id_needs_them(script):
    pytest.importorskip("ale_py")
    done = script("""
        from collector.envs import make
        print(make("ALE/Pong-v5", pixels=True, size=32).observation_space)
    """)
    assert done.stdout == "Dict('image': Box(0, 255, (32, 32, 3), uint8))\n", done.stderr


@pytest.mark.parametrize("pixels", [False, True])
def test_a_missing_mujoco_is_named(script, pixels):
    done = script(f"""
        import sys
        from collector.envs import headless, make

        hide = "import sys; sys.modules['mujoco'] = None"
        exec(hide)
        headless._PROBE = hide + headless._PROBE
        make("Hopper-v5", pixels={pixels})
    """)
    last = done.stderr.splitlines()[-1]
    assert "MissingDependencyError" in last and "gymnasium[mujoco]" in last


def test_a_missing_plugin_is_named_and_a_broken_one_does_not_hide_others(tmp_path, monkeypatch):
    (tmp_path / "broken_toys.py").write_text("raise RuntimeError('no licence')")
    (tmp_path / "good_toys.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('GoodToy-v0', 'gymnasium.envs.classic_control:PendulumEnv')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    table = [
        ("absent_toys", "^Absent", "absent"),
        ("broken_toys", "^X", ""),
        ("good_toys", "^X", ""),
    ]
    monkeypatch.setattr(plugins, "_PLUGINS", table)
    with pytest.raises(MissingDependencyError, match="pip install 'absent'"):
        make("AbsentToy-v0")
    assert make("GoodToy-v0").spec.id == make("good_toys:GoodToy-v0").spec.id == "GoodToy-v0"
    with pytest.raises(UsageError, match="broken_toys failed.*no licence"):
        make("Nothing-v0")
    del gymnasium.registry["GoodToy-v0"]


def test_frames_of_two_mujoco_renderers_do_not_mix():
    pytest.importorskip("dm_env")
    pytest.importorskip("imageio")
    names = ["dmc:pendulum-swingup", "InvertedPendulum-v5", "Reacher-v5"]
    alone = []
    for name in names:
        with make(name, pixels=True, size=32) as env:
            alone.append(env.reset(seed=0)[0]["image"])
    envs = [make(name, pixels=True, size=32) for name in names]
    for _ in range(2):
        for env, expected in zip(envs, alone, strict=True):
            np.testing.assert_array_equal(env.reset(seed=0)[0]["image"], expected)
    for env in envs:
        env.close()


@pytest.mark.parametrize(
    ("descriptor", "options", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v9", {}, "CartPole-v1"),
        ("zzzz", {}, "dmc:domain-task"),
        ("", {}, "descriptor must be"),
        (":x", {}, "descriptor must be"),
        ("dcm:walker-walk", {}, "Did you mean 'dmc:'"),
        ("toys:Countr", {}, "Did you mean 'Counter'"),
        ("builtins:dict", {}, "must return one"),
        ("math:pi", {}, "function or a class"),
        ("CartPole-v1", {"pixel": True}, "Did you mean 'pixels'"),
        ("CartPole-v1", {"pixels": "false"}, "True or False"),
        ("CartPole-v1", {"size": 32}, "pixels=True"),
        ("CartPole-v1", {"pixels": True, "size": [1, 2, 3]}, "size must be"),
        ("CartPole-v1", {"action_repeat": 0}, "action_repeat must be"),
        ("CartPole-v1", {"max_steps": 1.5}, "max_steps must be"),
        ("CartPole-v1", {"preset": "diamond"}, "option of atari:"),
        ("CartPole-v1", {"camera": 1}, "option of MuJoCo"),
    ],
)
def test_mistakes_say_what_to_do(descriptor, options, message, module):
    with pytest.raises(UsageError, match=message):
        make(descriptor, **options)
