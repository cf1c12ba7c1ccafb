"""SIGTERM keeps what Ctrl-C keeps. Every test sends a real signal to a real process."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from collecting import is_alive, pids, until
from recorders import KINDS

import collector
from collector import Dataset

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import collector
from collecting import WALK
from recorders import KINDS, Player
from toys import Counter, make_episode

def take(name="run", **options):
    '''Leaves two running episodes of 5 steps in memory.'''
    writer = collector.StepWriter(name, "parquet", alignment="from", streams=2, **options)
    zeros = np.zeros((5, 2))
    writer.extend({"observ": zeros, "action": zeros, "reward": zeros, "terminated": zeros > 0})
    return writer

def say(*words):
    print(*words, flush=True)

def wait():
    say("ready")
    time.sleep(60)

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""
KILLED = -signal.SIGTERM


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(program):
            paths = [str(Path(__file__).parents[1]), str(Path(collector.__file__).parents[1])]
            process = subprocess.Popen(
                [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program)],
                cwd=tmp_path,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


def ending(process, seconds=50):
    output, errors = process.communicate(timeout=seconds)
    return process.returncode, output, errors


def terminated(process, seconds=50):
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    process.terminate()
    return ending(process, seconds)


def steps(path):
    return sorted(record.steps for record in Dataset(path).records)


def counters(path):
    """Check the episodes of a `Player`, and count those that ended."""
    data = Dataset(sorted(path.iterdir()) if path.name == "parallel" else path)
    for episode in data:
        rows = np.arange(len(episode["observ"]))
        assert episode["observ"].tolist() == rows.tolist()
        assert episode["reward"].tolist() == (10 * rows).tolist()
        assert episode["action"].tolist() == (rows > 0).tolist() and episode["is_last"][-1]
    return sum(record.terminated for record in data.records)


def test_every_writer_keeps_what_ctrl_c_keeps(tmp_path, start):
    program = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.mkdir("{0}"), os.chdir("{0}")
        players = [Player(kind, kind, "hdf5", flush_seconds=3600) for kind in KINDS]
        later = collector.Writer("called", "parquet", flush_seconds=3600)
        players.append(Player("single", "none"))
        players[-1].env = collector.CollectDataset(Counter(), None, on_episode=later.write)
        for player in players:
            player.play(5)
        writer = collector.Writer("episodes", "parquet", flush_seconds=3600)
        writer.write(make_episode(4))
        with take("steps"):
            wait()
    """
    interrupted = start(program.format("int"))
    assert terminated(start(program.format("term"))) == (KILLED, "", "")
    assert interrupted.stdout.readline() == "ready\n"
    interrupted.send_signal(signal.SIGINT)
    assert ending(interrupted)[0] == -signal.SIGINT
    expected = {"single": [2, 3], "NextStep": [1, 1, 3, 3], "SameStep": [2, 2, 3, 3]}
    expected |= {"parallel/a": [2, 3], "parallel/b": [2, 3], "called": [2, 3]}
    for name, lengths in (expected | {"episodes": [3], "steps": [5, 5]}).items():
        assert steps(tmp_path / "term" / name) == steps(tmp_path / "int" / name) == lengths, name
        assert collector.verify(tmp_path / "term" / name).ok


def test_the_program_stops_at_the_signal_and_cannot_catch_it(tmp_path, start):
    program = """
        writer = take()
        try:
            terminate()
            say("went on")
        except BaseException:
            say("caught")
    """
    assert ending(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [5, 5]


@pytest.mark.parametrize("place", ["main", "others"])
def test_threads_that_step_and_flush_lose_no_episode_and_shift_no_row(tmp_path, start, place):
    program = f"""
        def play(kinds):
            players = [Player(kind, kind, "parquet", flush_seconds=3600) for kind in kinds]
            logs = [os.open(kind + ".log", os.O_CREAT | os.O_WRONLY) for kind in kinds]
            for step in range(10**9):
                for player, log in zip(players, logs):
                    player.play(1, annotate=step % 7 == 0)
                    os.pwrite(log, b"%d" % player.ended, 0)
                    if step % 50 == 0:
                        player.env.flush(partial=True)

        if {place == "main"}:
            play(KINDS)
        for kind in KINDS:
            threading.Thread(target=play, args=([kind],)).start()
        time.sleep(60 * (sys.version_info[:2] == (3, 12)))  # 3.12.1 starts no thread later.
    """
    process, logs = start(program), [tmp_path / f"{kind}.log" for kind in KINDS]
    until(lambda: all(log.exists() and int(log.read_text() or 0) > 40 for log in logs))
    process.terminate()
    assert ending(process) == (KILLED, "", "")
    for kind, log in zip(KINDS, logs, strict=True):
        assert 0 <= counters(tmp_path / kind) - int(log.read_text()) <= 2


@pytest.mark.parametrize(("pause", "kept"), [(0.05, 4), (60, 3)], ids=["short", "stuck"])
def test_a_step_under_way_is_kept_if_it_ends_in_time(tmp_path, start, pause, kept):
    program = f"""
        def observe(t):
            if t == 4:
                terminate()
                time.sleep({pause})
            return np.array(t)

        env = collector.CollectDataset(Counter(99, observe=observe), "run")
        env.reset()
        while True:
            env.step(1)
    """
    assert ending(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [kept]


def test_a_main_thread_that_is_stuck_in_native_code_does_not_matter(tmp_path, start):
    program = """
        import ctypes
        writer, lock, libc = take(), ctypes.create_string_buffer(256), ctypes.CDLL(None)
        libc.pthread_mutex_init(lock, None)
        libc.pthread_mutex_lock(lock)
        threading.Timer(0.1, say, ["ready"]).start()
        libc.pthread_mutex_lock(lock)
    """
    assert terminated(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [5, 5]


STALLED = """
    from collector.storage.local import LocalFolder

    class Stalled(LocalFolder):
        def publish(self, *arguments):
            time.sleep(60)

    hanging = Player("single", "hanging", "hdf5", flush_seconds=3600, on_episode=lambda _: wait())
    hanging.play(2)
    stalled, healthy = take(Stalled("stalled")), take()
    threading.Timer(0.1, say, ["ready"]).start()
    stalled.flush(partial=True)
"""


@pytest.mark.parametrize("deadline", [3, pytest.param(None, marks=pytest.mark.slow)])
def test_a_stalled_store_or_callback_delays_no_death_and_costs_no_other_data(
    tmp_path, start, deadline
):
    shorter = f"    collector._sigterm.DEADLINE_SECONDS = {deadline}\n"
    shorter += "    collector._sigterm.STEP_SECONDS = 0.1\n"
    assert terminated(start(shorter * bool(deadline) + STALLED), seconds=10)[0] == KILLED
    assert (steps(tmp_path / "run"), steps(tmp_path / "hanging")) == ([5, 5], [2])


def test_what_is_encoded_in_time_is_kept_if_the_rest_is_not(tmp_path, start):
    program = """
        from collector.write.draft import Draft

        add = Draft.add
        Draft.add = lambda *arguments: (time.sleep(0.1), add(*arguments))
        collector.write.queue.GROUP_BYTES = 1
        collector._sigterm.DEADLINE_SECONDS = 2
        writer = collector.Writer("run", "parquet", flush_seconds=3600, threads=1)
        for _ in range(100):
            writer.write(make_episode(3))
        wait()
    """
    assert terminated(start(program)) == (KILLED, "", "")
    assert 0 < len(steps(tmp_path / "run")) < 100


def test_a_store_that_fails_is_reported(tmp_path, start):
    program = """
        broken, healthy = take("broken"), take()
        os.rmdir("broken"), open("broken", "w").close()
        wait()
    """
    status, _, errors = terminated(start(program))
    assert status == KILLED and "not saved" in errors and "broken" in errors
    assert steps(tmp_path / "run") == [5, 5]


def test_a_signal_during_the_exit_lets_it_save(tmp_path, start):
    program = """
        player = Player("single", "run", on_episode=lambda _: terminate())
        player.play(2)
    """
    assert ending(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [2]


def test_the_programs_own_handler_wins(tmp_path, start):
    program = """
        def own(number, frame):
            say("own")
            if callable(previous):
                previous(number, frame)

        def outlive():
            terminate()
            time.sleep(0.3)

        previous = signal.signal(signal.SIGTERM, own)
        writers = [take("before")]
        outlive()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        writers.append(take("ignored"))
        outlive()
        for name in ("after", "after a thread"):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            make = threading.Thread(target=lambda: writers.append(take(name)))
            make.run() if name == "after" else (make.start(), make.join())
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            previous = signal.signal(signal.SIGTERM, own)
            outlive()
        for writer in writers:
            writer.close()
        time.sleep(0.3)
        outlive()
        sys.exit(7)
    """
    assert ending(start(program)) == (7, "own\n" * 4, "")


def test_asyncio_keeps_its_handler_and_ours_returns_after_it(tmp_path, start):
    program = """
        import asyncio

        async def serve():
            asked = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
            terminate()
            await asked.wait()

        writer = take()
        asyncio.run(serve())
        time.sleep(1)
        wait()
    """
    assert terminated(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [5, 5]


def test_pygame_does_not_swallow_the_signal(tmp_path, start):
    pytest.importorskip("pygame")
    program = """
        import gymnasium
        os.environ.pop("SDL_NO_SIGNAL_HANDLERS", None)
        os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
        env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        env.reset(), env.render()
        writer = take()
        wait()
    """
    assert terminated(start(program))[0] == KILLED
    assert steps(tmp_path / "run") == [5, 5]


def test_the_signal_is_caught_only_while_a_writer_is_open(start):
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux's /proc to see which signals are caught")
    program = """
        from collecting import until

        def caught():
            mask = open("/proc/self/status").read().split("SigCgt:")[1].split()[0]
            return int(mask, 16) >> (signal.SIGTERM - 1) & 1

        assert not caught()
        player = Player("single", "run")
        assert caught()
        player.env.close()
        until(lambda: not caught(), 20)
        player.play(1)
        assert caught()
    """
    assert ending(start(program)) == (0, "", "")


def test_a_forked_child_saves_its_own_episodes_and_leaves_its_parent_alone(tmp_path, start):
    program = """
        import multiprocessing
        context, player = multiprocessing.get_context("fork"), Player("single", "run")
        player.play(4)
        played = context.Event()
        idle = [context.Process(target=time.sleep, args=(60,)) for _ in range(10)]
        for child in idle:
            child.start()
            child.terminate()
        busy = context.Process(
            target=lambda: (Player.restart_all([player], 2), played.set(), time.sleep(60))
        )
        busy.start(), played.wait(), busy.terminate()
        for child in (*idle, busy):
            child.join()
            assert child.exitcode == -signal.SIGTERM
        time.sleep(0.3)
        wait()
    """
    assert terminated(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "everyone"),
    [("", False), ("workers=2", False), ("workers=2", True), ("workers=2, background=True", False)],
    ids=["alone", "workers", "as SLURM", "background"],
)
def test_collect_has_stored_every_step_when_it_dies(tmp_path, start, options, everyone):
    program = f"""
        def policy(observation):
            with open(f"{{os.getpid()}}.log", "a") as log:
                log.write(".")
            return [0, 0]

        collector.collect(
            WALK, "run", "parquet", steps=10**9, policy=policy, flush_seconds=3600,
            env_options={{"pause": 0.01, "length": 7}}, info_keys=["pid"], {options}
        )
        time.sleep(60 * {"background" in options})
        say("went on")
    """
    process, count = start(program), 2 if options else 1
    until(lambda: sum(log.stat().st_size > 10 for log in tmp_path.glob("*.log")) == count)
    process.terminate()
    for log in tmp_path.glob("*.log") if everyone else ():
        os.kill(int(log.stem), signal.SIGTERM)
    assert process.wait(50) == KILLED
    assert Dataset(tmp_path / "run").steps == sum(x.stat().st_size for x in tmp_path.glob("*.log"))
    assert ending(process) == (KILLED, "", "")
    until(lambda: not any(map(is_alive, pids(tmp_path / "run"))))


def test_a_worker_that_is_stuck_in_a_step_saves_the_steps_before(tmp_path, start):
    program = """
        def policy(observation, memory):
            memory["t"] = memory.get("t", 0) + 1
            if memory["t"] == 4:
                wait()
            return [0, 0]

        walk = {"length": 9}
        collector.collect(WALK, "run", steps=99, policy=policy, env_options=walk, workers=1)
    """
    assert terminated(start(program)) == (KILLED, "", "")
    assert steps(tmp_path / "run") == [3]


@pytest.mark.filterwarnings("ignore:A worker died")
def test_a_collection_outlives_a_worker_that_alone_gets_the_signal(tmp_path):
    def policy(observation, memory):
        memory["t"] = memory.get("t", 0) + 1
        if memory["t"] == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return [0, 0]

    options = {"env_options": {"length": 5}, "policy": policy, "workers": 1}
    done = collector.collect("collecting:Walk", tmp_path / "run", episodes=4, **options)
    assert (done.episodes, done.worker_deaths, steps(tmp_path / "run")) == (4, 1, [5] * 4)
