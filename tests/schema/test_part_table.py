"""A long table of episodes reads the same however its JSON is spelled."""

import json

import orjson
import pytest
from tampering import manifest_of
from toys import make_episode

from collector import CorruptShardError, Writer
from collector.schema.manifest import decode_manifest
from collector.schema.part_table import shortened

COUNT = 120
TABLE_LIKE = {"id": [f"{n:03}" for n in range(COUNT)], "created": [5] * COUNT}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path = tmp_path_factory.mktemp("table")
    with Writer(path, "parquet", flush_seconds=3600) as writer:
        for _ in range(COUNT):
            writer.write(make_episode(2, side=1))
    return manifest_of(next(path.glob("*.parquet")))


def with_fields(manifest, **fields):
    return manifest | {"episodes": manifest["episodes"] | fields}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"id": [f"{n:032X}" for n in range(COUNT)]},
        {"id": [f"e{n:03}" for n in range(COUNT)]},
        {"id": [f"e{n}" for n in range(COUNT)]},
        {"id": ["abc", "a", "abcde", *(f"{n:03}" for n in range(COUNT - 3))]},
        {"rows": [2] * (COUNT - 1) + [22], "created": [2**53 - 1] + [0] * (COUNT - 1)},
        {"last": [True, False] * (COUNT // 2), "seed": [str(2**70 + n) for n in range(COUNT)]},
        {"seed": [None, "-3"] * (COUNT // 2), "total_reward": [0.0, -0.0] * (COUNT // 2)},
        {"group": ['a],"metadata":[{},'] * COUNT},
        {"metadata": [{"a": [1], "environment": [0] * COUNT}] + [{}] * (COUNT - 1)},
    ],
)
def test_every_field_is_read_as_it_is_stored(written, fields):
    manifest = with_fields(written, **fields)
    table = manifest["episodes"]
    for text in (orjson.dumps(manifest), json.dumps(manifest).encode()):
        parts = decode_manifest(text, "shard").parts
        assert parts.rows == sum(table["rows"])
        assert [parts.keyed_handle(n) for n in range(COUNT)] == table["id"]
        for name, values in table.items():
            expected = [v and int(v) for v in values] if name == "seed" else values
            assert repr([getattr(part, name) for part in parts]) == repr(expected), name


def test_what_the_library_writes_is_shortened(written):
    text = orjson.dumps(written)
    assert len(shortened(text).json) < len(text) / 2


def test_a_table_inside_an_environment_is_left_whole(written):
    manifest = with_fields(written, environment=[0] * COUNT)
    manifest["environments"] = [{"noted": {"episodes": TABLE_LIKE}}]
    parts = decode_manifest(orjson.dumps(manifest), "shard").parts
    assert list(parts.field("id")) == written["episodes"]["id"]
    assert json.loads(parts[0].environment.json) == manifest["environments"][0]


@pytest.mark.parametrize(
    "fields",
    [
        {"id": ["a/c"] * COUNT},
        {"id": ["a" * 65] * COUNT},
        {"rows": [2]},
        {"rows": [2] * (COUNT + 1)},
        {"rows": [2.0] * COUNT},
        {"rows": [0] * COUNT},
        {"rows": [2**62, 2**62 + 1] * (COUNT // 2)},
        {"created": [2**63] * COUNT},
        {"start": [-1] * COUNT},
        {"last": [1] * COUNT},
        {"seed": ["1"] * (COUNT - 1) + [""]},
        {"total_reward": ["much"] * COUNT},
        {"environment": [0] * COUNT},
    ],
)
def test_a_table_that_is_not_valid_is_refused(written, fields):
    manifest = with_fields(written, **fields)
    for text in (orjson.dumps(manifest), json.dumps(manifest).encode()):
        with pytest.raises(CorruptShardError, match="shard: the manifest is not valid"):
            decode_manifest(text, "shard")
