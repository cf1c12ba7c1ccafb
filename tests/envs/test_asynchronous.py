import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from collector.envs import ActionRepeat, Async, make
from collector.errors import CollectorWarning, UsageError, WorkerError


@pytest.fixture(params=["thread", "process"])
def strategy(request):
    return request.param


@pytest.fixture
def Tool(Counter):
    class Tool(Counter):
        def run(self, func, *args):
            return func(*args)

        def explode(self):
            raise KeyError("no such joint")

    return Tool


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def ends(pid):
    deadline = time.monotonic() + 30
    while running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not running(pid)


@pytest.mark.filterwarnings("ignore")
def test_it_behaves_like_the_environment(strategy, play):
    with Async(lambda: make("Pendulum-v1"), strategy) as env:
        assert play(gymnasium.Wrapper(env), 3) == play(make("Pendulum-v1"), 3)
        assert env.spec.id == vars(env)["recipe"]["descriptor"] == "Pendulum-v1"
        assert env.np_random_seed == 3
        check_env(env, skip_render_check=True)


def test_promises_keep_their_own_copies_in_any_order(strategy, Tool):
    with Async(lambda: ActionRepeat(Tool(9), 1), strategy) as env:
        promises, action = [env.reset(blocking=False)], np.zeros(1)
        for action[0] in (1, 2, 3):
            promises.append(env.step(action, blocking=False))
        assert [promise()[0]["t"][0] for promise in reversed(promises)] == [3, 2, 1, 0]
        assert promises[1]() is promises[1]()
        assert np.ravel(env.actions).tolist() == [1, 2, 3]
        assert env.call("run", max, 1, 2) == env.run(abs, -2) == 2
        env.set_wrapper_attr("length", 4)
        assert env.step(0)[2] and env.get_wrapper_attr("length") == 4
        assert not hasattr(env, "missing") and "recipe" not in vars(env)


def test_a_call_returns_before_its_work_is_done(strategy, Tool, tmp_path):
    def wait(path):
        import time

        while not path.exists():
            time.sleep(0.005)
        return "done"

    with Async(Tool, strategy) as env:
        first = env.call("run", wait, tmp_path / "go", blocking=False)
        large = [env.call("run", np.negative, np.ones(200_000), blocking=False) for _ in range(4)]
        (tmp_path / "go").touch()
    assert first() == "done" and large[-1]().sum() == -200_000


def test_an_exception_comes_with_its_traceback_and_the_worker_lives_on(strategy, Tool):
    with Async(Tool, strategy) as env:
        promise = env.call("explode", blocking=False)
        assert env.step(0)[1] == 10
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"(?s)KeyError: 'no such joint'.*in explode"):
                promise()
    env.close()
    with pytest.raises(UsageError, match="closed"):
        env.step(0)


def test_failures_in_building_and_closing_are_raised(strategy, Tool):
    children = set(multiprocessing.active_children())
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        Async(lambda: 1 / 0, strategy)
    Tool.close = Tool.explode
    with pytest.raises(WorkerError, match="no such joint"):
        Async(Tool, strategy).close()
    assert set(multiprocessing.active_children()) <= children


def test_what_cannot_be_pickled_is_an_error_and_no_more(Tool):
    with Async(Tool, "process") as env:
        with pytest.raises(WorkerError, match="pickle"):
            env.run(lambda: __import__("threading").Lock())
        with pytest.raises(UsageError, match="An argument"):
            env.step(threading.Lock())
        assert env.step(0)[1] == 10


def test_a_dead_worker_is_an_error_and_takes_its_children_along(Tool):
    def fork():
        import os
        import time

        return os.fork() or (time.sleep(60), os._exit(0))  # The child keeps the pipe open.

    with Async(Tool, "process") as env:
        worker, child = env.run(os.getpid), env.run(fork)
        promise = env.call("run", time.sleep, 60, blocking=False)
        os.kill(worker, signal.SIGKILL)
        for call in (promise, env.reset):
            with pytest.raises(WorkerError, match="died.*signal 9"):
                call()
    assert ends(child)


def test_no_process_outlives_close_or_the_last_reference(Tool):
    stuck, dropped = Async(Tool, "process", close_timeout=0.2), Async(Tool, "process")
    pids = [stuck.run(os.getpid), dropped.run(os.getpid)]
    promise = stuck.call("run", time.sleep, 60, blocking=False)
    with pytest.warns(CollectorWarning, match="close_timeout"):
        stuck.close()
    del dropped
    gc.collect()
    assert not any(map(running, pids))
    with pytest.raises(WorkerError):
        promise()


PARENT = """
import os, sys, gymnasium
from collector.envs import Async

class Loud(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def pid(self): return os.getpid()
    def close(self): os.write(1, b"closed ")

if __name__ == "__main__":
    envs = [Async(Loud, "process", start_method=method) for method in ("fork", "spawn")]
    envs.append(Async(Loud, "thread"))
    print(envs[0].pid(), envs[1].pid(), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(("ending", "closed"), [("exit", 3), ("kill", 2)])
def test_workers_close_and_end_with_their_parent(tmp_path, ending, closed):
    (tmp_path / "parent.py").write_text(PARENT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "parent.py"], text=True, **pipes) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        if ending == "kill":
            parent.kill()
        output, errors = parent.communicate(timeout=60)
    assert (output.count("closed"), errors) == (closed, "")
    assert len(pids) == 2 and all(map(ends, pids))


def test_dm_control_renders_on_the_workers_thread(play):
    pytest.importorskip("dm_control")

    def build():
        return make("dmc:pendulum-swingup", size=16)

    with build() as here, Async(build) as there:
        assert play(here, 0, 2) == play(there, 0, 2) == play(here, 0, 2)


def test_a_rendering_thread_that_is_never_closed_exits_silently(script):
    pytest.importorskip("dm_control")
    done = script("""
        from collector.envs import Async, make
        env = Async(lambda: make("dmc:pendulum-swingup", size=8))
        print(env.reset()[0]["image"].shape)
    """)
    assert (done.stdout, done.stderr, done.returncode) == ("(8, 8, 3)\n", "", 0)


def test_mistakes_say_what_to_do(Counter):
    with pytest.raises(UsageError, match="lambda"):
        Async(Counter())
    with pytest.raises(UsageError, match="'thread' or 'process'"):
        Async(Counter, "ray")
    with pytest.raises(WorkerError, match="must return a Gymnasium"):
        Async(dict)


@pytest.mark.parametrize(("platform", "shared"), [("linux", True), ("darwin", False)])
def test_the_default_on_macos_is_a_process(monkeypatch, platform, shared):
    monkeypatch.setattr("collector.envs.asynchronous.sys", types.SimpleNamespace(platform=platform))

    def build():
        env = gymnasium.make("CartPole-v1")
        env.pid = os.getpid()
        return env

    with Async(build) as worker:
        assert (worker.pid == os.getpid()) == shared
