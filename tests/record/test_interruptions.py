"""Ctrl-C, exit and worker processes, for all three recorders."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from recorders import KINDS, Player

import collector
from collector import Dataset

RECORD = tuple(
    str(Path(collector.__file__).parent / name)
    for name in ("record", "write/lifecycle.py", "write/callbacks.py")
)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def finished(player):
    """Check every stored episode, and count those that ended."""
    data = Dataset(player.folders())
    for record, episode in zip(data.records, data, strict=True):
        rows = np.arange(record.steps + 1)
        assert episode["observ"].tolist() == rows.tolist()
        assert episode["reward"].tolist() == (10 * rows).tolist()
        assert episode["action"].tolist() == (rows > 0).tolist()
        assert record.total_reward == 10 * rows.sum()
        assert episode["is_last"][-1] and (not record.terminated or record.steps == 3)
    return sum(record.terminated for record in data.records)


@contextlib.contextmanager
def interrupting(place, seen):
    """Raise KeyboardInterrupt at a line of the recorders; note the lines that run in `seen`."""

    def trace(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(RECORD):
            return None
        here = (code.co_filename, frame.f_lineno)
        # Leaving a `with` block counts as its first line again, but takes no signal.
        if event == "line" and "lock:" not in source(here[0])[here[1] - 1]:
            seen[here] = seen.get(here, 0) + 1
            if (here, seen[here]) == place:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(before)


@functools.cache
def source(file):
    return Path(file).read_text().splitlines()


def interrupt_everywhere(tmp_path, kind, stride, options):
    def attempt(number, place):
        player, seen = Player(kind, tmp_path / str(number), "npz", **options), {}
        player.play(4)
        with interrupting(place, seen):
            player.play(6, annotate=True)
        ended = player.ended
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if number % 2:  # As in a notebook, where the loop goes on.
                player.play(2)
        player.env.close()
        assert ended <= finished(player) <= player.ended + player.width, place
        return seen

    lines = attempt(0, None)
    places = [
        (line, visit) for line, count in lines.items() for visit in {1, count // 2 + 1, count}
    ]
    assert len(places) > 200
    for number, place in enumerate(places[::stride], 1):
        attempt(number, place)


def test_ctrl_c_at_any_line_keeps_every_finished_episode(tmp_path, kind):
    interrupt_everywhere(tmp_path, kind, 29, {"part_bytes": 100})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"part_bytes": 60}, {"on_episode": len}])
def test_ctrl_c_at_every_line_keeps_every_finished_episode(tmp_path, kind, options):
    interrupt_everywhere(tmp_path, kind, 1, options)


SCRIPT = """
import sys
from recorders import KINDS, Player
players = [Player(kind, f"{sys.argv[1]}/{kind}", "parquet", flush_seconds=3600) for kind in KINDS]
try:
    for player in players:
        player.play(50)
    print("running", flush=True)
    while True:
        for player in players:
            player.play(1)
finally:
    print(*[player.ended for player in players])
"""


def test_ctrl_c_without_close_keeps_every_finished_episode(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, str(tmp_path)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    for kind, count in zip(KINDS, map(int, output.split()), strict=True):
        assert 10 < count <= finished(Player(kind, tmp_path / kind)) <= count + 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("method", "flush_seconds"), [("fork", None), ("fork", 60), ("spawn", 60)])
def test_a_worker_writes_each_episode_once(tmp_path, method, flush_seconds):
    players = [Player(kind, tmp_path / kind, "hdf5", flush_seconds=flush_seconds) for kind in KINDS]
    for player in players:
        player.play(7)
    context = multiprocessing.get_context(method)
    workers = [context.Process(target=Player.restart_all, args=(players, 3)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0, 0]
    for player in players:
        player.env.close()
        assert finished(player) == player.ended + 2 * player.width
        assert all(collector.verify(folder).ok for folder in player.folders())
        assert len(Dataset(player.folders())) <= player.ended + 3 * player.width


SIGNALS = """
import faulthandler, random, signal, sys, warnings
from pathlib import Path
import collector
from recorders import KINDS, Player

warnings.simplefilter("ignore")
sys.unraisablehook = lambda e: e.exc_type is KeyboardInterrupt or print(e, file=sys.stderr)
rng, package, armed = random.Random(0), str(Path(collector.__file__).parent), False

def ctrl_c(number, frame):
    global armed
    while armed and frame is not None:
        if frame.f_code.co_filename.startswith(package):
            armed = False
            raise KeyboardInterrupt
        frame = frame.f_back

signal.signal(signal.SIGALRM, ctrl_c)
for kind in KINDS:
    for number, options in enumerate([{"flush_seconds": 0.002}, {"part_bytes": 70}]):
        player, hits = Player(kind, f"{sys.argv[1]}/{kind}{number}", "parquet", **options), 0
        data = collector.Dataset(player.env.live_view()) if number else None
        while hits < int(sys.argv[2]):
            faulthandler.dump_traceback_later(20, exit=True)
            player.play(rng.randrange(5))
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1.5e-3), 1e-4)
                while armed:  # Python ignores an interrupt inside a finalizer.
                    player.play(2, annotate=rng.random() < 0.5)
                    if rng.random() < 0.01:
                        player.env.flush(partial=True)
                    if number and rng.random() < 0.2:
                        len(data)
            except KeyboardInterrupt:
                hits, player.over = hits + 1, True
            signal.setitimer(signal.ITIMER_REAL, 0)
        player.env.close()
        assert not number or data.steps == collector.Dataset(player.folders()).steps
        print(f"{kind}{number}", player.ended)
"""


@pytest.mark.parametrize("hits", [30, pytest.param(400, marks=pytest.mark.slow)])
def test_real_signals_at_random_moments_lose_no_finished_episode(tmp_path, hits):
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-c", SIGNALS, str(tmp_path), str(hits)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode, done.stderr, len(done.stdout.splitlines())) == (0, "", 8), done.stderr
    for name, ended in map(str.split, done.stdout.splitlines()):
        player = Player(name[:-1], tmp_path / name)
        assert 0 < int(ended) <= finished(player) <= int(ended) + hits * player.width
        assert all(collector.verify(folder).ok for folder in player.folders())


@pytest.mark.filterwarnings("ignore")
def test_ctrl_c_in_a_step_writer_loses_no_episode_and_shifts_no_row(tmp_path):
    def attempt(path, place):
        writer = collector.StepWriter(path, "parquet", alignment="from")
        seen, tried, ended = {}, [], []

        def add(times):
            for t in times:
                tried.append(t)
                row = {"observ": t, "action": t + 1, "reward": t + 1.0, "terminated": t % 3 == 2}
                writer.add({**row, "next/observ": t + 1})
                ended.extend([t + 1] * (t % 3 == 2))

        add(range(2))
        with interrupting(place, seen):
            add(range(2, 5))
        # An interrupt before the writer's first statement is one before the call.
        before = place and source(place[0][0])[place[0][1] - 1].strip().startswith(
            ("try:", "self._add_rows(")
        )
        add(range(tried[-1] + (not before), 9))
        writer.close()
        data = Dataset(path)
        for episode in data:
            real = episode.get("has_observation", np.ones(len(episode["observ"]), bool))[1:]
            assert (episode["action"] == episode["reward"]).all(), place
            assert (episode["action"][1:] == episode["observ"][:-1] + 1).all(), place
            assert (episode["action"][1:] == episode["observ"][1:])[real].all(), place
        assert set(ended) <= {e["observ"][-1] for e in data if e["is_terminal"][-1]}, place
        return seen

    lines = attempt(tmp_path / "all", None)
    places = [(line, visit) for line, count in lines.items() for visit in {1, count}]
    assert len(places) > 150
    for number, place in enumerate(places[::7]):
        attempt(tmp_path / str(number), place)
