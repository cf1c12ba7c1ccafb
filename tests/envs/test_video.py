import numpy as np
import pytest
from PIL import Image, ImageSequence

from collector.envs import RecordEpisodeVideo, make, make_vector
from collector.errors import StorageError, UsageError

av = pytest.importorskip("av")


def frames(path):
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def steps_shown(path):
    return [round(frame.mean() / 40) for frame in frames(path)]


@pytest.mark.parametrize("kind", ["mp4", "gif"])
def test_one_labelled_video_per_episode_under_the_log_folder(Counter, tmp_path, kind):
    with RecordEpisodeVideo(Counter(3), "clips", log_dir=tmp_path, format=kind) as env:
        env.reset(), env.reset()
        for _ in range(3):
            assert not list(tmp_path.glob(f"clips/*.{kind}"))
            env.step(0)
        assert steps_shown(tmp_path / "clips" / f"training-000000.{kind}") == [0, 1, 2, 3]
        env.training = False
        env.reset(), env.step(0)
    assert env.videos[1] == tmp_path / "clips" / f"evaluation-000000.{kind}"
    assert steps_shown(env.videos[1]) == [0, 1]
    assert set((tmp_path / "clips").iterdir()) == set(env.videos)


def test_an_mp4_states_the_matrix_and_the_range_of_its_colours(Counter, tmp_path):
    class Green(Counter):
        def render(self):
            return np.tile(np.uint8([30, 220, 60]), (16, 16, 1))

    with RecordEpisodeVideo(Green(1), tmp_path) as env:
        env.reset(), env.step(0)
    with av.open(str(env.videos[0])) as video:
        frame = next(video.decode(video=0))
    assert (frame.colorspace, frame.color_range) == (6, 1)  # BT.601, limited
    np.testing.assert_allclose(frame.to_ndarray()[[0, -1], 0] * 1.0, [141, 56], atol=2)


def test_recorders_that_share_a_folder_overwrite_nothing(Counter, tmp_path):
    def wrap(_):
        return RecordEpisodeVideo(Counter(1), tmp_path, log_dir="elsewhere", format="gif", every=2)

    for _ in range(2):
        envs = make_vector("CartPole-v1", 2, autoreset_mode="same_step", wrap=wrap)
        envs.reset()
        for _ in range(3):
            envs.step([0, 0])
        envs.close()
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        f"training-00000{n}.gif" for n in range(8)
    ]


@pytest.mark.parametrize("api", ["parallel", "aec"])
def test_a_pettingzoo_game_is_one_video(tmp_path, api):
    pytest.importorskip("pettingzoo")
    pytest.importorskip("pygame")
    from pettingzoo.classic.rps import rps

    game = (rps.parallel_env if api == "parallel" else rps.env)(
        render_mode="rgb_array", max_cycles=3, screen_height=200
    )
    env = RecordEpisodeVideo(game, tmp_path)
    env.reset(seed=0)
    steps = 0
    while env.agents:
        assert not env.videos
        steps += 1
        if api == "parallel":
            env.step(dict.fromkeys(env.agents, 1))
        else:
            env.step(None if any(env.last()[2:4]) else 1)
    assert len(frames(env.videos[0])) == steps + 1 > 3


def test_dicts_with_all_end_when_all_are_done(Counter, tmp_path):
    class Team(Counter):
        def step(self, action):
            over = super().step(action)[2]
            return {}, {}, {"first": True, "__all__": False}, {"__all__": over}, {}

    env = RecordEpisodeVideo(Team(3), tmp_path, format="gif")
    env.reset(), env.step({}), env.step({}), env.step({})
    assert [steps_shown(path) for path in env.videos] == [[0, 1, 2, 3]]


def test_mistakes_are_refused_when_the_wrapper_is_built(Counter, tmp_path):
    for env, options, message in [
        (make("CartPole-v1"), {}, "render_mode='rgb_array'"),
        (make_vector("CartPole-v1", 1), {}, "wrap="),
        (Counter(), {"format": "avi"}, "'mp4' or 'gif'"),
        (Counter(), {"fps": 0}, "fps"),
    ]:
        with pytest.raises(UsageError, match=message):
            RecordEpisodeVideo(env, tmp_path, **options)
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot write"):
        RecordEpisodeVideo(Counter(), tmp_path / "file")
