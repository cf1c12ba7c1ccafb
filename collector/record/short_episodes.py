"""Joining short episodes of one environment into one chunk.

Making a chunk of a single CartPole episode costs more than recording all of its steps.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from collector._types import JsonObject
from collector.schema import records
from collector.schema.columns import Column
from collector.schema.environment import Environment
from collector.schema.records import Ending, Part
from collector.write.chunk import Chunk

#: A larger episode gains nothing from being joined with others.
SHORT_BYTES = 2**15
MOST_SHORT_EPISODES = 256
#: The bytes of the observations, actions and rewards; then rows, `created`, ending, seed and tags.
ShortEpisode = tuple[bytearray, bytearray, bytearray, int, int, Ending, int | None, JsonObject]


def join_short_episodes(
    episodes: Sequence[ShortEpisode], columns: tuple[Column, ...], environment: Environment | None
) -> Chunk:
    *by_column, rows, created, endings, seeds, tags = zip(*episodes, strict=True)
    arrays = {
        column.name: np.ndarray((sum(rows), *column.shape), column.dtype, b"".join(pieces))
        for column, pieces in zip(columns, by_column, strict=True)
    }
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    totals = [records.sum_rewards(arrays["reward"][start:stop]) for start, stop in bounds]
    terminated, truncated = zip(*endings, strict=True)
    same = itertools.repeat
    start, last, revision, group = same(0), same(True), same(0), same(None)
    fields = zip(
        *(records.new_ids(len(rows)), created, start, rows, last, revision, totals),
        *(terminated, truncated, seeds, group, tags, same(environment)),
        strict=False,
    )
    # A NamedTuple's own constructor takes twice as long.
    return Chunk(columns, arrays, list(map(tuple.__new__, same(Part), fields)))
