import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_array_equal

from collector.envs import DoneOnLifeLoss, Monitor, TorchEnv, make, make_vector
from collector.errors import UsageError

ale_py = pytest.importorskip("ale_py")
cv2 = pytest.importorskip("cv2")
FIRE = 1


def shrunk(screen):
    return cv2.resize(screen, (64, 64), interpolation=cv2.INTER_AREA)


def test_a_step_is_four_frames_with_the_last_two_pooled_and_the_last_screen_is_kept():
    env = make("atari:Breakout", preset="diamond", noops=0, max_num_frames_per_episode=42)
    plain = gymnasium.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.0)
    assert_array_equal(env.reset(seed=0)[0], shrunk(plain.reset(seed=0)[0]), strict=True)
    for action in [FIRE] * 7 + [2] * 3:
        screens = [plain.step(action)[0] for _ in range(4)]
        assert_array_equal(env.step(action)[0], shrunk(np.maximum(*screens[2:])))
    observation, _, _, truncated, _ = env.step(2)
    assert truncated
    assert_array_equal(observation, shrunk([plain.step(2)[0] for _ in range(2)][-1]))


def test_episodes_start_with_up_to_30_noops_at_the_chosen_size():
    env = make("atari:pong", size=[40, 50])
    assert env.reset(seed=0)[0]["image"].shape == (40, 50, 3)
    frames = {env.reset()[1]["episode_frame_number"] for _ in range(15)}
    assert len(frames) > 5 and min(frames) >= 1 and max(frames) <= 30


def test_the_deepmind_preset_stacks_grey_frames_and_clips_only_for_training():
    rewards = {}
    for training in (True, False):
        env = make("atari:ms_pacman", preset="deepmind", training=training)
        env.reset(seed=0)
        steps = [env.step(3) for _ in range(100)]
        rewards[training] = max(step[1] for step in steps)
    assert rewards == {True: 1, False: 10}
    assert steps[-1][0].shape == (4, 84, 84) and steps[-1][0].dtype == np.uint8
    assert_array_equal(steps[-1][0][:3], steps[-2][0][1:])


@pytest.mark.parametrize("mode", [*AutoresetMode, "native"])
def test_each_life_is_an_episode_and_the_game_goes_on(mode):
    if mode == "native":
        games = ale_py.AtariVectorEnv(
            "breakout", 2, autoreset_mode="SameStep", use_fire_reset=False
        )
    else:
        games = make_vector("atari:Breakout", 2, 0, preset="diamond", autoreset_mode=mode)
    games = Monitor(games)
    envs = Monitor(DoneOnLifeLoss(games))
    envs.reset()
    lives = []
    while not games.episodes:
        # Only the first game serves, so the second never loses a life.
        observation, _, terminated, truncated, info = envs.step(np.array([FIRE, 0]))
        assert not terminated[1] and not truncated.any()
        if info["life_lost"][0]:
            lives.append(info["lives"][0])
            if mode in (AutoresetMode.SAME_STEP, "native"):
                assert_array_equal(info["final_obs"][0], observation[0])
            if mode == AutoresetMode.SAME_STEP:
                assert info["final_info"]["lives"][0] == lives[-1]
                assert info["_final_obs"].tolist() == [True, False]
        if mode == AutoresetMode.DISABLED and terminated[0]:
            start, info = envs.reset(options={"reset_mask": terminated})
            assert games.episodes or np.array_equal(start, observation)
    assert lives == [4, 3, 2, 1] and len(envs.episodes) == 5
    (game,) = games.episodes
    skipped = 4 if mode == AutoresetMode.NEXT_STEP else 0
    assert sum(life["length"] for life in envs.episodes) == game["length"] - skipped
    assert sum(life["return"] for life in envs.episodes) == game["return"]
    envs.close()


def test_a_reward_in_the_step_between_lives_is_paid_later(Counter):
    class Lives(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"lives": 2}

        def step(self, action):
            return *super().step(action)[:4], {"lives": 1}

    envs = DoneOnLifeLoss(gymnasium.vector.SyncVectorEnv([Lives]))
    envs.reset()
    steps = [envs.step([3]) for _ in range(3)]
    assert [(step[1][0], step[2][0]) for step in steps] == [(10, True), (0, False), (50, True)]
    assert envs.unwrapped.envs[0].actions == [3, 0, 3]


def test_tensors_from_ale_pys_own_vector_environment():
    torch = pytest.importorskip("torch")
    games = ale_py.AtariVectorEnv("breakout", 2, autoreset_mode="SameStep", use_fire_reset=False)
    envs = TorchEnv(DoneOnLifeLoss(games))
    envs.reset(seed=0)
    info = {}
    while "final_obs" not in info:
        observation, *_, info = envs.step(torch.tensor([FIRE, 0]))
    assert observation.shape == (2, 4, 84, 84) and info["_final_obs"].tolist() == [True, False]
    assert torch.equal(info["final_obs"][0], observation[0]) and not info["final_obs"][1].any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make("atari:Breakuot"), "Did you mean 'Breakout'"),
        (lambda: make("atari:Pong", preset="dqn"), "'diamond' or 'deepmind'"),
        (lambda: make("atari:Pong", frameskip=2), "action_repeat"),
        (lambda: make("atari:Pong", pixels=False), "always has pixels"),
        (lambda: DoneOnLifeLoss(make("CartPole-v1")), "vector environment"),
        (lambda: DoneOnLifeLoss(make_vector("CartPole-v1", 1)).reset(), "lives"),
    ],
)
def test_mistakes_say_what_to_do(build, message):
    with pytest.raises(UsageError, match=message):
        build()
