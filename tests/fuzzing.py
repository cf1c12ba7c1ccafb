"""Fuzzes the parsers of this library. Every input must give right data or a CollectorError.

    pip install atheris
    python tests/fuzzing.py manifest|trailer|pages|packets SECONDS

A target returns whether its input could be read. `test_fuzzing.py` runs each on seeded inputs; add
to it whatever the fuzzer finds.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    import atheris

    _instrumented = atheris.instrument_imports(include=["collector"])
else:
    _instrumented = contextlib.nullcontext()

with _instrumented:
    import collector
    from collector.dataset.dataset import view_of
    from collector.dataset.summary import summarize
    from collector.formats import locator
    from collector.formats.frames.decode import decode_group
    from collector.formats.frames.packets import Group
    from collector.formats.opening import open_shard
    from collector.formats.parquet.thrift import data_pages
    from collector.storage.codecs import DECODE_ERRORS
    from collector.storage.folder import Folder
    from collector.storage.local import LocalFolder

GOLDEN = Path(__file__).parents[1] / "schema" / "golden"
#: Of each kind, the shard that holds a whole episode.
SHARDS = [next(GOLDEN.glob(f"v1/{kind}/*-[46].*")) for kind in ("npz", "hdf5-zstd", "parquet-lz4")]
SHARDS += GOLDEN.glob("v2/npz/*")
BODIES = [file.read_bytes() for file in SHARDS]
ARCHIVES = [SHARDS[0], *sorted((GOLDEN / "v0").iterdir())]


class OneFile(Folder):
    path = "memory"
    publish = remove = create = None

    def __init__(self, name, data):
        self.name, self.data = name, data

    def names(self):
        return [self.name]

    def subfolders(self):
        return []

    def is_file(self, name):
        return name == self.name

    def child(self, name):
        return LocalFolder(str(GOLDEN / "absent"))

    def tail(self, name, size):
        return self.data[-size:], len(self.data)

    def read(self, name, offset, size):
        return self.data[offset : offset + size]

    def open(self, name):
        return io.BytesIO(self.data)


def read_everything(name, content):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = collector.Dataset(OneFile(name, content))
        _ = data.schema.observation_space, data.schema.action_space, summarize(view_of(data).index)
        episodes = list(data)
    for record, episode in zip(data.records, episodes, strict=True):
        assert {len(rows) for rows in episode.values()} == {record.steps + 1}
    return episodes


def manifest(data):
    """Any manifest under a right checksum; its first byte picks the blocks that it describes."""
    which, text = (data[0] if data else 0) % len(SHARDS), data[1:]
    body, ending = BODIES[which], b"PAR1" * (SHARDS[which].suffix == ".parquet")
    size = len(body) + len(text) + locator.SIZE + len(ending)
    found = b"COLLECTOR:%016x:%08x:%08x:%016x:%08x" % (
        len(body),
        len(text),
        zlib.crc32(text),
        size,
        0,
    )
    with contextlib.suppress(collector.CollectorError):
        read_everything(SHARDS[which].name, body + text + found + ending)
        return True
    return False


def trailer(data):
    """Any npz file. Whatever is read from it must be a column of one of the sound ones."""
    with contextlib.suppress(collector.CollectorError):
        for episode in read_everything("episode.npz", data):
            for name, rows in episode.items():
                assert name.startswith("is_") or rows.tobytes() in SOUND, name
        return True
    return False


def pages(data):
    with contextlib.suppress(collector.CollectorError):
        for page in data_pages(data, 0, len(data)):
            assert 0 < page.offset <= page.offset + page.size <= len(data)
        return True
    return False


def packets(data):
    """Any bytes under a right checksum; the first picks the column whose first block they are."""
    reader = ENCODED[(data[0] if data else 0) % len(ENCODED)]
    rows, skip = reader.block(0).rows, reader.block(0).skip
    frames = np.empty((rows, *reader.shape), reader.column.dtype)
    with contextlib.suppress(*DECODE_ERRORS):
        group = Group.parse(memoryview(data[1:]), rows, skip)
        decode_group(reader.format, reader.shape, group, {n: [f] for n, f in enumerate(frames)})
        return True
    return False


_VERSION_2 = open_shard(OneFile(SHARDS[3].name, BODIES[3]), SHARDS[3].name)
ENCODED = [reader for c in _VERSION_2.columns if (reader := _VERSION_2.frames(c.name))]
SOUND = {rows.tobytes() for file in ARCHIVES for rows in np.load(file).values()}
TARGETS = {"manifest": manifest, "trailer": trailer, "pages": pages, "packets": packets}


def seeds(target):
    if target == "trailer":
        return [file.read_bytes() for file in ARCHIVES]
    if target == "packets":
        return [bytes([n, *next(r.stored_blocks(0, 1))[1]]) for n, r in enumerate(ENCODED)]
    if target == "pages":
        return [BODIES[2][4:1500]]
    found = [locator.find(body, len(body), at_end=False) for body in BODIES]
    return [bytes([i]) + BODIES[i][at.offset : at.offset + at.size] for i, at in enumerate(found)]


ODD = [None, True, -1, 0, 1, 2, 7, 2**31, 2**62, 2**64, 1e308, "", "nan", "9" * 5000, [], {}, [[]]]
ODD += ["text", "bool", "int8", "float64", "strings", "utf8", "utf32", "bits", "int32", "raw"]
ODD += ["lz4", "zstd", "zlib", "deflate", "Box", "Dict", "Text", "Discrete", "reward", "is_last"]
ODD += ["none", "packets", "jpeg", "png", "h264", "av1", "hevc", "delta", "uint16", "AAAA", 16, 64]


def change_a_value(data, seed):
    """Most changes to a manifest's bytes only break its JSON, so change its values too."""
    rng = random.Random(seed)
    document = node = json.loads(data[1:])
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not node[key] or not isinstance(node[key], dict | list) or rng.random() < 0.1:
            break
        node = node[key]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(ODD)
    return data[:1] + json.dumps(document, separators=(",", ":")).encode()


def mutate(data, max_size, seed):
    if seed % 4:
        with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):
            return change_a_value(data, seed)[:max_size]
    return atheris.Mutate(data, max_size)


if __name__ == "__main__":
    name, seconds = sys.argv[1:3]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [
            f"-max_total_time={seconds}",
            "-timeout=10",
            "-rss_limit_mb=1024",
            "-max_len=16384",
        ]
        atheris.Setup(
            [sys.argv[0], corpus, *limits, *sys.argv[3:]],
            TARGETS[name],
            custom_mutator=mutate if name == "manifest" else None,
        )
        atheris.Fuzz()
