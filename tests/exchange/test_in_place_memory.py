"""What is kept of a dataset in place counts within `cache_bytes`."""

import gc
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign_data import save_h5

import collector
from collector.storage.cache import BlockCache
from collector.storage.memo import Memo

EPISODES, ROWS, CACHE_BYTES = 48, 250, 2**21


def episodes():
    """12 MB of light columns."""
    return np.random.default_rng(0).normal(size=(EPISODES, ROWS, 240)).astype(np.float32)


def lerobot(folder, heavy=False):

    (folder / "meta").mkdir(parents=True)
    (folder / "data").mkdir()
    for number, states in enumerate(episodes()):
        states = np.tile(states, 2) if heavy else states
        lists = pa.FixedSizeListArray.from_arrays(states.ravel(), states.shape[1])
        table = pa.table({"observation.state": lists, "action": states[:, 0]})
        pq.write_table(table, folder / f"data/episode_{number:06d}.parquet", use_dictionary=False)
    features = {"observation.state": {"dtype": "float32", "shape": [states.shape[1]]}}
    info = {"codebase_version": "v2.1", "fps": 10, "features": features, "chunks_size": 1000}
    info["data_path"] = "data/episode_{episode_index:06d}.parquet"
    (folder / "meta/info.json").write_text(json.dumps(info))
    listed = ({"episode_index": n, "length": ROWS, "tasks": []} for n in range(EPISODES))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    return folder


def lerobot_with_heavy_rows(folder):
    return lerobot(folder, heavy=True)


def robomimic(folder):
    folder.mkdir()
    arrays = {f"data/demo_{n}/obs/state": states for n, states in enumerate(episodes())}
    arrays |= {f"data/demo_{n}/actions": np.ones(ROWS) for n in range(EPISODES)}
    return save_h5(folder / "demos.hdf5", arrays)


def kept_after_reading(source, cache_bytes):
    data = collector.Dataset(source, cache_bytes=cache_bytes)
    data.read(0)
    gc.collect()
    tracemalloc.start()
    try:
        before = pa.total_allocated_bytes()
        for number in range(len(data)):
            data.read(number)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", [lerobot, lerobot_with_heavy_rows, robomimic])
def test_reading_everything_keeps_no_more_than_cache_bytes(make, tmp_path, monkeypatch):
    monkeypatch.setattr("collector.storage.cache.SHARE_FLOOR", 0)
    source = make(tmp_path / "source")
    assert kept_after_reading(source, 2**30) > CACHE_BYTES
    assert kept_after_reading(source, CACHE_BYTES) < CACHE_BYTES * 1.25  # Readers take some too.


def test_memos_of_one_kind_have_one_share_and_blocks_make_way(monkeypatch):
    monkeypatch.setattr("collector.storage.cache.SHARE_FLOOR", 0)
    cache, blocks, memos = BlockCache(1000), {}, [Memo("videos", 1 / 2) for _ in range(3)]
    for number in range(20):
        cache.keep(blocks, number, np.zeros(50, np.uint8))
    for memo in memos:
        memo.count_in(cache)
        for key in range(5):
            memo.get(key, lambda: np.zeros(50, np.uint8))
    assert [sum(key in memo for key in range(5)) for memo in memos] == [0, 5, 5]
    assert len(blocks) == 10
