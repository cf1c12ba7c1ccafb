import shlex
import sys

import pytest

import collector
from collector.cli.main import main


def test_collected_episodes_replay_and_a_wrong_environment_fails(tmp_path, capsys, format):
    collect = ["collect", "CartPole-v1", str(tmp_path), "--format", format, "--seed", "0"]
    assert main([*collect, "--episodes", "7", "--envs", "3"]) == 0
    steps = collector.Dataset(tmp_path).steps
    capsys.readouterr()
    assert main(["replay", tmp_path.as_uri()]) == 0
    assert capsys.readouterr().out == f"7 of 7 episodes replayed exactly ({steps} steps).\n"
    words = ["--episode", "-1", "--env-option", "sutton_barto_reward=true"]
    assert main(["replay", str(tmp_path), *words]) == 1
    first, last = capsys.readouterr().out.splitlines()
    assert first.startswith("Episode 6 (")
    assert first.endswith("differs first in row 1, column 'reward': stored 1.0, replayed 0.0")
    assert last == "0 of 1 episode replayed exactly (0 steps), 1 different."
    assert main(["replay", str(tmp_path), *words, "--column", "observ"]) == 0


@pytest.mark.parametrize("descriptor", ["replayed_here:build", "replayed_here:Here-v0"])
def test_stored_code_runs_only_with_the_flag_that_the_error_gives(
    tmp_path, capsys, monkeypatch, descriptor
):
    (tmp_path / "replayed_here.py").write_text(
        "import gymnasium\n"
        "from toys import Counter as build\n"
        "gymnasium.registry.pop('Here-v0', None)\n"
        "gymnasium.register('Here-v0', build)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        assert (
            main(["collect", descriptor, "data", "--episodes", "2", "--env-option", "length=5"])
            == 0
        )
        del sys.modules["replayed_here"]
        assert main(["replay", "data"]) == 1
        assert "replayed_here" not in sys.modules
        (line,) = capsys.readouterr().err.splitlines()
        assert main(["replay", "data", *shlex.split(line.partition(" give ")[2][:-1])]) == 0
        assert "(10 steps)" in capsys.readouterr().out
    finally:
        sys.modules.pop("replayed_here", None)
        sys.modules["gymnasium"].registry.pop("Here-v0", None)


def test_frames_collected_as_video_replay_within_a_stated_tolerance(tmp_path, capsys):
    pytest.importorskip("av")
    folder, short = str(tmp_path), ["--env-option", "pixels=true", "--env-option", "max_steps=5"]
    assert (
        main(
            [
                "collect",
                "Pendulum-v1",
                folder,
                "--episodes",
                "1",
                *short,
                "--codec",
                "image=h264,quality=20",
            ]
        )
        == 0
    )
    assert main(["replay", folder]) == 0
    assert "stored lossily" in capsys.readouterr().out
    collector.add_layer(folder, "other", lambda rows: {"reward": rows["reward"] + 1})
    assert main(["replay", folder, "--layer", "other"]) == 1
