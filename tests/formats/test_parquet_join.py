"""Row groups that were written side by side make one ordinary file."""

import contextlib
import io

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import assert_same, make_episode

import collector
from collector.formats.parquet import builder as parquet
from collector.formats.parquet import thrift


def test_a_footer_is_encoded_as_it_was_read():
    file = io.BytesIO()
    table = pa.table({f"c{n}": [[-1.5], None, [n * 2.0**40]] for n in range(20)})
    pq.write_table(table, file, row_group_size=1, write_page_index=True)
    data = file.getvalue()
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    fields, end = thrift.read_struct(footer, 0)
    assert end == len(footer) and thrift.encode_struct(fields) == footer


def test_far_apart_fields_and_negative_numbers_survive():
    fields = {1: (thrift.I64, -(2**63)), 40: (thrift.TRUE, None), 41: (thrift.BINARY, b"")}
    assert thrift.read_struct(thrift.encode_struct(fields), 0)[0] == fields


@pytest.mark.parametrize("threads", [1, 3])
def test_stock_readers_filter_joined_row_groups_by_their_statistics(tmp_path, monkeypatch, threads):
    monkeypatch.setattr(parquet, "_SHARE_BYTES", 1)
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 40_000)
    episodes = [make_episode(20 + mark, mark) for mark in range(12)]
    options = {"threads": threads, "block_rows": 4, "part_bytes": 30_000, "flush_seconds": 60}
    with collector.Writer(tmp_path, "parquet", **options) as writer:
        ids = [writer.write(episode).id for episode in episodes]
    (shard,) = tmp_path.iterdir()
    assert pq.read_metadata(shard).num_row_groups > 15 and collector.verify(tmp_path).ok
    assert pq.read_schema(shard).field("episode_id").type == pa.string()
    for key, found, episode in zip(ids, collector.Dataset(tmp_path), episodes, strict=True):
        assert_same(found, episode)
        query = "select reward from read_parquet(?) where episode_id = ? order by step"
        rewards = duckdb.execute(query, [str(shard), key]).fetchnumpy()["reward"]
        table = pq.read_table(shard, filters=[("episode_id", "=", key)])
        assert rewards.tolist() == table["reward"].to_pylist() == episode["reward"].tolist()


def test_a_failure_between_row_groups_stores_no_row_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 20_000)
    write, calls = parquet.ParquetBuilder._write, []

    def failing(builder, table):
        calls.append(table)
        if len(calls) == 7:
            raise MemoryError
        return write(builder, table)

    monkeypatch.setattr(parquet.ParquetBuilder, "_write", failing)
    monkeypatch.setattr("collector.write.queue.GROUP_BYTES", 1)
    episodes = [make_episode(24, mark) for mark in range(2)]
    with collector.Writer(tmp_path, "parquet", threads=1, flush_seconds=60) as writer:
        for episode in episodes:
            writer.write(episode)
        with contextlib.suppress(collector.StorageError):
            writer.flush()
    assert len(calls) > 8 and collector.verify(tmp_path).ok
    assert pq.read_table(tmp_path).num_rows == 48
    for found, episode in zip(collector.Dataset(tmp_path), episodes, strict=True):
        assert_same(found, episode)
