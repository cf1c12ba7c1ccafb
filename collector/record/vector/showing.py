"""Showing a loader the newest rows of a log directly, which is much quicker than by a cut."""

import numpy as np

from collector.record.vector.cut import CutRules
from collector.record.vector.rows import Log, LogRows, Names
from collector.schema import records
from collector.schema.records import Ending, Part
from collector.write.live_store import LiveStore


def show_directly(log: Log, piece: LogRows, rules: CutRules, store: LiveStore) -> bool:
    """Append a piece with one row a stream to the store. False if only a cut can show it."""
    streams, first = piece.envs, piece.first
    if len(streams) > 1 and not (streams[1:] > streams[:-1]).all():
        return False
    if not store.follows(streams, first):
        return False
    ends = 1 in piece.terminated.tobytes() or 1 in piece.truncated.tobytes()
    last = piece.terminated | piece.truncated if ends else None
    # Of the rows that belong between others, only an episode's closing row comes in its order.
    if piece.time_keys is not None and (last is None or not last.all()):
        return False
    ended: list[tuple[int, Ending]] = []
    if last is not None:
        if (first & last).any():
            return False
        for at in last.nonzero()[0].tolist():
            ending = piece.terminated.item(at), piece.truncated.item(at)
            ended.append((at, ending if rules.endings_known else records.UNKNOWN))
    begun = _begin_episodes(log, piece, rules) if 1 in first.tobytes() else []
    store.append(rules.stored, streams, piece.values, begun, ended, rules.of_action, piece.repeat)
    return True


def _begin_episodes(log: Log, piece: LogRows, rules: CutRules) -> list[tuple[int, Part]]:
    """Give them ids and times, which the log keeps for its next cut."""
    rows = piece.first.nonzero()[0]
    ids, created = records.new_ids(len(rows)), records.now(len(rows)) + np.arange(len(rows))
    log.names.append(Names(rows + (piece.stop - len(piece.envs)), ids, created))
    begun = []
    for at, key, time in zip(rows.tolist(), ids, created.tolist(), strict=True):
        seed, metadata = (
            piece.seeds[at] if piece.seeds else None,
            {"env_index": piece.envs.item(at)},
        )
        so_far = 0, 0, False, 0, 0.0, False, False
        begun.append((at, Part(key, time, *so_far, seed, None, metadata, rules.environment)))
    return begun
