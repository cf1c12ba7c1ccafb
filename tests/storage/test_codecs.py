import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.storage import codecs
from collector.storage.deflate_segment import compress_segment
from collector.storage.pool import Pool


@given(st.lists(st.tuples(st.integers(1, 256), st.integers(1, 150_000)), min_size=1, max_size=4))
def test_segments_decode_alone_and_as_one_stream(sections):
    rng = np.random.default_rng(sections[0])
    blocks = [rng.integers(0, symbols, size, np.uint8) for symbols, size in sections]
    blocks.append(np.concatenate(blocks * 2))
    segments = [bytes(compress_segment(block)) for block in blocks]
    for block, segment in zip(blocks, segments, strict=True):
        assert codecs.decode("deflate", segment, len(block)).tobytes() == block.tobytes()
    whole = zlib.decompress(b"".join(segments) + codecs.DEFLATE_ENDING, -15)
    assert whole == np.concatenate(blocks).tobytes()


@pytest.mark.parametrize("codec", ["zlib", "zstd", "lz4"])
def test_a_block_shorter_than_claimed_is_an_error(codec):
    import pyarrow

    plain = np.arange(100, dtype=np.uint8)
    data = pyarrow.compress(plain, "lz4_raw") if codec == "lz4" else codecs.compress(codec, plain)
    assert codecs.decode(codec, data, 100).tobytes() == plain.tobytes()
    with pytest.raises(codecs.DECODE_ERRORS):
        codecs.decode(codec, data, 101)


def test_a_pool_can_be_used_from_its_own_threads_and_passes_errors_on():
    pool = Pool(2)
    nested = [pool.submit(pool.map, abs, range(-50, 0)) for _ in range(8)]
    assert all(future.result() == list(range(50, 0, -1)) for future in nested)
    with pytest.raises(ZeroDivisionError):
        pool.map(lambda number: 1 / number, range(-50, 50))
    pool.close()
