"""How long `collector view` takes to draw its table. Needs playwright, and chromium on PATH.

python benchmarks/viewer.py [FORMAT ...] [--episodes N]

The browser is open already. The clock runs from the moment the command has done its imports until
the browser has painted the table and both charts; the time with Python's start is shown too.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import time

import common
import numpy as np
from playwright.sync_api import sync_playwright

import collector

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


def open_once(browser, path, count):
    """Return seconds: of opening the dataset, to the table, with Python's start, of sorting."""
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
            shown = page.evaluate(PAINTED)
            drawn = time.perf_counter()
            if shown != count:
                raise SystemExit(f"The table has {shown} episodes, not {count}.")
            return opened - began, drawn - began, drawn - launched, page.evaluate(SORTED)
        finally:
            page.close()
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["parquet", "hdf5"], metavar="FORMAT")
    parser.add_argument("--episodes", type=int, default=100_000)
    args = parser.parse_args()
    with sync_playwright() as playwright, common.scratch() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for format in args.formats:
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
