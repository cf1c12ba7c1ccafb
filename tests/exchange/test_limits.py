"""Conversions that meet long text, impossible sizes, full disks, and rows of no episode."""

import resource
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
from memory import peak_of

import collector
from collector import ConversionError, UsageError

ROWS, LONG = 2000, "é" + "x" * 50_000  # 400 MB, were every row padded to the longest
TEXTS = [LONG if row == 5 else "ok" for row in range(ROWS)]


def long_csv(folder, order=range(ROWS)):
    lines = [f"0,{row},1,1,{TEXTS[row]}" for row in order]
    (folder / "log.csv").write_text("\n".join(["ep,step,obs,action,note", *lines]))
    return folder / "log.csv"


def long_hdf5(folder):
    with h5py.File(folder / "log.h5", "w") as file:
        file.update(ep=[0] * ROWS, obs=[1] * ROWS, action=[1] * ROWS, note=TEXTS)
    return folder / "log.h5"


SOURCES = {
    "csv": long_csv,
    "shuffled csv": lambda folder: long_csv(folder, reversed(range(ROWS))),
    "hdf5": long_hdf5,
    "rlds steps": lambda _: [
        {"steps": [{"observation": 1, "action": 1, "note": t} for t in TEXTS]}
    ],
    "rlds lists": lambda _: [
        {"steps": {"observation": [1] * ROWS, "action": [1] * ROWS, "note": TEXTS}}
    ],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_an_import_does_not_pad_text(tmp_path, kind):
    source, out = SOURCES[kind](tmp_path), tmp_path / "out"
    assert peak_of(lambda: collector.convert(source, out, "parquet", alignment="from")) < 80 << 20
    assert collector.Dataset(out)[0]["info/note"].tolist() == [*TEXTS, ""]


@pytest.mark.parametrize(
    ("format", "file", "key"),
    [
        ("d4rl", "dataset.hdf5", "infos/note"),
        ("minari", "data/main_data.hdf5", "episode_0/infos/note"),
    ],
)
def test_an_export_does_not_pad_text(tmp_path, format, file, key):
    source, out = long_csv(tmp_path), tmp_path / "out"
    assert peak_of(lambda: collector.convert(source, out, format, alignment="from")) < 80 << 20
    with h5py.File(out / file) as stored:
        assert stored[key].asstr()[:ROWS].tolist() == TEXTS


@pytest.mark.parametrize("chunks", [True, None])
def test_an_hdf5_file_that_declares_what_it_never_wrote_is_refused(tmp_path, chunks):
    with h5py.File(tmp_path / "empty.h5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**12,), "f4", chunks=chunks)
    with pytest.raises(ConversionError, match=r"'terminals' declares the shape \(10{12},\).*1 GiB"):
        collector.convert(tmp_path / "empty.h5", tmp_path / "out")


def test_workers_have_a_maximum(tmp_path):
    with pytest.raises(UsageError, match="workers may be at most 1,024"):
        collector.collect("CartPole-v1", tmp_path, episodes=1, workers=10**9)


def small_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


@pytest.mark.parametrize("format", ["minari", "d4rl"])
def test_a_failed_write_gives_one_line_and_the_export_can_be_repeated(tmp_path, format):
    image = np.random.default_rng(0).integers(0, 256, (20, 2048), np.uint8)
    with collector.Writer(tmp_path / "in", "parquet") as writer:
        for _ in range(3):
            writer.write({"image": image, "action": np.arange(20), "reward": np.zeros(20)})
    command = [sys.executable, "-m", "collector", "convert", tmp_path / "in", tmp_path / "out"]
    done = subprocess.run(
        [*command, "--format", format], preexec_fn=small_files, capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "Cannot export" in line and "File too large" in line
    assert collector.convert(tmp_path / "in", tmp_path / "out", format).episodes == 3


def test_minari_statistics_that_are_not_finite_get_a_note(tmp_path):
    with collector.Writer(tmp_path / "in", "parquet") as writer:
        for reward in (1.0, np.nan, np.inf):
            writer.write({"observ": [0, 1], "action": [0, 1], "reward": [0, reward]})
    notes = collector.convert(tmp_path / "in", tmp_path / "out", "minari").notes
    assert any(note.endswith("NaN or infinite (2 episodes).") for note in notes)


def test_rows_that_stable_worldmodel_puts_in_no_episode_are_counted(tmp_path):
    with h5py.File(tmp_path / "store.h5", "w") as file:
        file.update(
            pixels=np.arange(12), action=np.arange(12), ep_offset=[6, 1, 2], ep_len=[3, 3, 3]
        )
    notes = collector.convert(tmp_path / "store.h5", tmp_path / "out").notes
    assert "Not carried: 5 rows that 'ep_offset' and 'ep_len' put in no episode." in notes


def test_invalid_rlds_episodes_are_counted(tmp_path):
    steps = {"observation": [1, 2], "action": [1, 0]}
    episodes = [{"steps": steps, "invalid": flag} for flag in (True, False, True)]
    report = collector.convert(episodes, tmp_path / "out")
    assert report.episodes == 1 and "Not carried: 2 episodes flagged invalid." in report.notes
