"""How fast `collector view` draws its table and plays cameras. Needs playwright and chromium.

python benchmarks/viewer.py [FORMAT ...] [--episodes N] [--codecs CODEC ...]

The browser is open already. For the table, the clock runs from the moment the command has done its
imports until the browser has painted the table and both charts. The cameras are three of 640x480 at
30 rows a second, from the corpus of a robot arm.
"""

import argparse
import contextlib
import io
import re
import shutil
import statistics
import subprocess
import sys
import time

import common
import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

import collector
from collector.view.api import Api

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
COMMAND = """
import sys, collector.cli.main, collector.cli.view
print("imported", flush=True)
sys.exit(collector.cli.main.main(["view", sys.argv[1], "--port", "0"]))
"""
PAINTED = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  while (!document.querySelector("#rows [role=row]")) await frame();
  await frame();
  await frame();
  return +document.querySelector("#table").ariaRowCount - 1;
}"""
SORTED = """async () => {
  const start = performance.now();
  document.querySelector("#head [title=Return]").click();
  await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return (performance.now() - start) / 1000;
}"""

PLAYED = """async (seconds) => {
  const camera = document.querySelector("#pictures figure"), rows = [];
  new MutationObserver(() => rows.push(+camera.dataset.row))
    .observe(camera, { attributeFilter: ["data-row"] });
  document.querySelector("#play").click();
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  document.querySelector("#play").click();
  return [rows.at(-1) / seconds, new Set(rows).size / seconds];
}"""
CAMERAS = ("top", "left", "right")
FPS, PLAYED_SECONDS = 30, 5


def write(path, format, count):
    """Episodes the size of CartPole's, with a seed and the metadata of `collector collect`."""
    rng = np.random.default_rng(0)
    with collector.Writer(path, format, flush_seconds=3600, shard_bytes=2**20) as writer:
        for index in range(count):
            rows = int(rng.integers(9, 40))
            acted = np.arange(rows) > 0
            episode = {
                "observ": rng.random((rows, 4), np.float32),
                "action": rng.integers(0, 2, rows) * acted,
                "reward": rng.random(rows, np.float32) * acted,
            }
            tags = {"policy": "random", "policy_version": index // 1000}
            writer.write(episode, terminated=True, truncated=False, seed=index, metadata=tags)


@contextlib.contextmanager
def viewing(browser, path):
    """Yield the page, and when the command was launched, had imported, and had opened `path`."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    launched = time.perf_counter()
    command = [sys.executable, "-c", COMMAND, str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.stdout.readline()
            began = time.perf_counter()
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            opened = time.perf_counter()
            page.goto(url, wait_until="commit")
            yield page, launched, began, opened
        finally:
            page.close()
            server.terminate()


def open_once(browser, path, count):
    """Return seconds: of opening the dataset, to the table, with Python's start, of sorting."""
    with viewing(browser, path) as (page, launched, began, opened):
        shown = page.evaluate(PAINTED)
        drawn = time.perf_counter()
        if shown != count:
            raise SystemExit(f"The table has {shown} episodes, not {count}.")
        return opened - began, drawn - began, drawn - launched, page.evaluate(SORTED)


def write_cameras(path, codec):
    files = sorted((common.CORPUS / "arm" / "rgb480").iterdir())
    footage = np.stack([Image.open(file).convert("RGB") for file in files])
    codecs = None if codec == "lossless" else dict.fromkeys(CAMERAS, codec)
    with collector.Writer(path, "parquet", codecs=codecs) as writer:
        for rows in (FPS * PLAYED_SECONDS + 10, 12):
            last = len(footage) - 1
            order = abs((np.arange(rows) + 20 * np.arange(3)[:, None]) % (2 * last) - last)
            episode = {name: footage[own] for name, own in zip(CAMERAS, order, strict=True)}
            joints = np.sin(np.arange(rows)[:, None] * np.linspace(0.01, 0.1, 6))
            episode |= {"state": joints, "action": joints, "reward": np.zeros(rows)}
            writer.write(episode, metadata={"fps": FPS})


def frame_seconds(path, route):
    """The server's CPU time for a frame."""
    data = collector.Dataset(path)
    answer, query = Api(data).routes[route], {"id": data.records[0].id, "column": CAMERAS[0]}
    began, row = time.process_time(), 0
    while row < 60:
        row += Image.open(io.BytesIO(answer(query | {"start": str(row)}).body)).height // 480
    return (time.process_time() - began) / row


def play(browser, path, codec):
    write_cameras(path, codec)
    with viewing(browser, path) as (page, *_):
        page.wait_for_selector("#pictures figure:last-child[data-exact=true]")
        advanced, shown = page.evaluate(PLAYED, PLAYED_SECONDS)
        page.wait_for_selector("#pictures figure:last-child[data-exact=true]")
        began = time.perf_counter()
        page.keyboard.press("ArrowDown")
        page.wait_for_selector("#pictures figure[data-row='0']")
        waited = time.perf_counter() - began
    common.report(f"view, three cameras, {codec}: played", advanced, "rows/s", at_least=FPS - 1)
    common.report("  of which drawn", shown, "rows/s")
    common.report("  from a key to the next episode's frames", waited, "s")
    png, jpeg = (frame_seconds(path, f"/api/{route}") for route in ("frames", "preview"))
    common.report("  the server's CPU time for a frame", 1000 * jpeg, "ms")
    common.report("  an exact frame takes", png / jpeg, "x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["parquet", "hdf5"], metavar="FORMAT")
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--codecs", nargs="*", default=["lossless", "jpeg", "h264", "av1"])
    args = parser.parse_args()
    with sync_playwright() as playwright, common.scratch() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for codec in args.codecs:
            play(browser, folder / codec, codec)
        for format in args.formats if args.episodes else ():
            write(folder / format, format, args.episodes)
            runs = [open_once(browser, folder / format, args.episodes) for _ in range(5)]
            opened, drawn, whole, sort = map(statistics.median, zip(*runs, strict=True))
            shards = len(list((folder / format).iterdir()))
            what = f"view, {args.episodes:,} episodes in {shards:,} {format} shards"
            common.report(f"{what}: table drawn", drawn, "s", at_most=2)
            common.report("  of which opening the dataset", opened, "s")
            common.report("  with Python's start and imports", whole, "s")
            common.report("  sorting by return", sort, "s")


if __name__ == "__main__":
    main()
