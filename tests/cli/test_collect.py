import contextlib
import fcntl
import os
import pty
import shlex
import signal
import struct
import subprocess
import sys
import termios
import types
from pathlib import Path

import gymnasium
import pytest
from collecting import WALK, contents, is_alive, pids, until
from toys import Counter

import collector
from collector.cli.main import main
from collector.dataset.dataset import view_of


@contextlib.contextmanager
def command(*words, **options):
    """The command in a process group of its own, as a shell would start it."""
    paths = [str(Path(file).parents[1]) for file in (__file__, collector.__file__)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(
        [sys.executable, "-m", "collector", "collect", *map(str, words)],
        env=environment,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*words):
    return main(["collect", *map(str, words)])


def test_it_reports_what_it_added(tmp_path, capsys, format):
    for _ in range(2):
        assert run("CartPole-v1", tmp_path, "--episodes", 2, "--seed", 0, "--format", format) == 0
    out, err = capsys.readouterr()
    assert (out.count("Added 2 finished episodes"), err) == (2, "")
    assert len(contents(tmp_path)) == 4


def test_options_reach_the_environment_and_the_record(tmp_path):
    pytest.importorskip("pygame")
    options = "--steps 5 --envs 2 --pixels --size 16x24 --max-steps 2 --action-repeat 2"
    more = "--env-option g=1.5 --exclude state --tag run=a --format hdf5 --compression zstd"
    assert run("Pendulum-v1", tmp_path, *options.split(), *more.split()) == 0
    data = collector.Dataset(tmp_path)
    assert sorted(record.steps for record in data.records) == [1, 2, 2]
    assert data[0]["image"].shape[1:] == (16, 24, 3)
    assert "state" not in data[0]
    assert data.records[0].metadata["run"] == "a"
    recipe = view_of(data).index.part(0).environment.recipe["kwargs"]
    assert (recipe["g"], recipe["action_repeat"]) == (1.5, 2)


def test_a_policy_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_agent.py").write_text("class Agent:\n    def __call__(self, o): return 1\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    words = "CartPole-v1 run --episodes 2 --workers 1 --policy my_agent:Agent"
    assert run(*words.split()) == 0
    assert [set(episode["action"][1:]) for episode in collector.Dataset("run")] == [{1}, {1}]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("CartPole-v1", "--episodes N or --steps N"),
        ("CartPol-v1 --episodes 1", "Did you mean 'CartPole-v1'"),
        ("CartPole-v1 --episodes 1 --policy agent.py", "module:callable"),
        ("CartPole-v1 --episodes 1 --ray head", "HOST:PORT"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, capsys, words, message):
    env, *flags = words.split()
    assert run(env, tmp_path / "run", *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def with_a_route():
    route = gymnasium.spaces.Sequence(gymnasium.spaces.Discrete(3))
    space = gymnasium.spaces.Dict({"t": gymnasium.spaces.Discrete(9), "my route": route})
    return Counter(space=space, observe=lambda t: {"t": t, "my route": (1, 2)})


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("routes:make", "--max-length 'my route=32'"),
        ("routes:make", "--exclude 'my route'"),
        ("CartPole-v1 --size 16", "--pixels"),
    ],
)
def test_advice_names_flags_that_work(tmp_path, capsys, monkeypatch, words, advice):
    pytest.importorskip("pygame")
    monkeypatch.setitem(sys.modules, "routes", types.SimpleNamespace(make=with_a_route))
    env, *flags = words.split()
    assert run(env, tmp_path, "--episodes", 1, *flags) == 1
    assert advice in capsys.readouterr().err
    assert run(env, tmp_path, "--episodes", 1, *flags, *shlex.split(advice)) == 0


def test_the_advice_for_ataris_memory_works(tmp_path, capsys):
    pytest.importorskip("ale_py")
    assert run("atari:ms_pacman", tmp_path, "--steps", 1, "--no-pixels") == 1
    assert "'ALE/MsPacman-v5' with --env-option obs_type=ram" in capsys.readouterr().err
    assert run("ALE/MsPacman-v5", tmp_path, "--steps", 1, "--env-option", "obs_type=ram") == 0


@pytest.mark.parametrize("workers", [[], ["--workers", 1]])
def test_dm_control_pixels_exit_without_noise(tmp_path, workers):
    pytest.importorskip("dm_control")
    words = ["--episodes", "2", "--max-steps", "3", "--format", "parquet"]
    with command("dmc:walker-walk", tmp_path, *words, *workers) as process:
        assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert collector.Dataset(tmp_path)[1]["image"].shape == (4, 64, 64, 3)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        (signal.SIGINT, 0),
        (signal.SIGINT, 2),
        (signal.SIGTERM, 0),
        (signal.SIGTERM, 2),
        (signal.SIGKILL, 1),
    ],
)
def test_a_signal_keeps_every_finished_episode_and_leaves_no_worker(tmp_path, kind, workers):
    walk = ["--env-option", "length=3", "--env-option", "pause=0.01", "--info-key", "pid"]
    words = ["--episodes", 10**6, "--format", "parquet", "--flush-seconds", 600, *walk]
    words += ["--policy", "logged:act"] + ["--workers", workers] * bool(workers)
    log = tmp_path / "log"
    log.touch()
    (tmp_path / "logged.py").write_text(
        "def act(observation, memory):\n"
        "    memory['t'] = memory.get('t', 0) + 1\n"
        "    if memory['t'] == 3:\n"
        "        with open('log', 'a') as log: log.write('.')\n"
        "    return [0, 0]\n"
    )
    with command(WALK, "run", *words, cwd=tmp_path) as process:
        until(lambda: log.stat().st_size >= 5)
        os.killpg(process.pid, kind)
        _, err = process.communicate(timeout=120)  # The workers share these pipes.
    if kind != signal.SIGKILL:
        ending = (130, "collector: interrupted\n") if kind == signal.SIGINT else (-kind, "")
        assert (process.returncode, err) == ending
    records = collector.Dataset(tmp_path / "run").records
    assert [record.steps for record in records] == [3] * log.stat().st_size
    until(lambda: not any(map(is_alive, pids(tmp_path / "run"))))


def test_a_terminal_shows_progress(tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    words = ["--episodes", 10, "--env-option", "length=2", "--env-option", "pause=0.05"]
    try:
        with command(WALK, tmp_path, *words, stderr=terminal) as process:
            assert process.wait(120) == 0
        os.set_blocking(screen, False)
        assert b"/10 [" in os.read(screen, 2**16)
    finally:
        os.close(screen)
        os.close(terminal)
