"""DreamerV3's replay: one stream of rows, cut into npz chunks that each name their successor."""

import hashlib
import string
from datetime import timedelta

import numpy as np

from collector import _args
from collector._types import Arrays
from collector.exchange.export.base import last_only
from collector.exchange.export.dreamerv3_agent import AgentColumns
from collector.exchange.export.npz import HELD_BYTES, NpzExporter, created
from collector.formats.containers.lazy import Columns, concatenate, join, view, zeros
from collector.schema.records import CUT_SHORT
from collector.sources.source import Episode

CHUNK_ROWS = 1024
_DIGITS = string.digits + string.ascii_letters


class ChunkExporter(NpzExporter):
    takes = ("for_agent",)
    shift = "actions one row earlier: row t holds the action taken from observation t"

    def _check_options(self) -> None:
        self._for_agent = _args.flag("for_agent", self._options.get("for_agent", False))

    def _plan(self, first: Episode) -> None:
        self._lose(["ids", "creation times"])
        self._lose_environment()
        self._lose_card()
        self._agent = AgentColumns(self._columns, self._layout.action_space)
        if self._for_agent:
            self._remarks += self._agent.notes()
        else:
            self._remark_on_extras()
            self._remarks += self._agent.mismatches()
        if "stepid" in self._columns:
            self._remarks.append("Not carried: the column stepid, which is made anew.")
        if not any(name.startswith("dyn/") for name in self._columns):
            self._remarks.append(
                "The chunks hold no cached model state (dyn/*), so DreamerV3 needs "
                "--replay_context 0."
            )
        self._remarks.append(
            "DreamerV3 loads its replay folder only beside a checkpoint. For a new run, start it "
            "once with --run.steps 0, which saves one."
        )
        size = sum(column.row_bytes for column in self._columns.values()) + 32
        self._capacity = max(1, min(CHUNK_ROWS, HELD_BYTES // size))
        self._pending: list[Arrays] = []
        self._rows = 0
        self._first = first.id, created(first)

    def _review(self, episode: Episode) -> None:
        self._review_ending(episode, unknown="truncations", both="terminations")
        self._review_final_observation(episode)
        self._lose_record(episode, "seed", "group", "metadata")

    def _open(self, resumed: bool) -> None:
        super()._open(resumed)
        self._state.setdefault("chunks", 0)

    def _write(self, episode: Episode, columns: Columns) -> None:
        rows = episode.steps + 1
        actions = [name for name, column in self._columns.items() if column.role == "action"]
        if self._for_agent:
            columns, actions = self._agent.convert(columns), self._agent.actions
        columns = {**columns, "is_first": np.arange(rows) == 0}
        # DreamerV3 leaves an abandoned episode without is_last too, and sets it when sampling.
        columns["is_last"] = last_only(rows, episode.ending != CUT_SHORT)
        columns["is_terminal"] = last_only(rows, episode.ending[0])
        for name in actions:
            columns[name] = join(view(columns[name], 1, rows), zeros(columns[name]))
        start = 0
        while start < rows:
            stop = min(rows, start + self._capacity - self._rows)
            self._pending.append({name: column[start:stop] for name, column in columns.items()})
            self._rows, start = self._rows + stop - start, stop
            if self._rows == self._capacity:
                self._close_chunk()

    def _seal(self) -> None:
        if self._rows:
            self._close_chunk()
        super()._seal()

    def _close_chunk(self) -> None:
        pending, rows, index = self._pending, self._rows, self._state["chunks"]
        self._pending, self._rows = [], 0
        chunk: Columns = {name: concatenate([p[name] for p in pending]) for name in pending[0]}
        chunk_id, successor = self._id(index), self._id(index + 1)
        counter = np.arange(rows, dtype=">u4").view(np.uint8).reshape(rows, 4)
        chunk["stepid"] = np.hstack(
            [np.tile(np.frombuffer(chunk_id, np.uint8), (rows, 1)), counter]
        )
        moment = self._first[1] + timedelta(microseconds=index)
        name = f"{moment:%Y%m%dT%H%M%SF%f}-{_spell(chunk_id)}-{_spell(successor)}-{rows}.npz"
        self._publish(name, chunk)
        self._state["chunks"] += 1
        self._state["files"] += 1

    def _id(self, index: int) -> bytes:
        return hashlib.blake2b(f"{self._first[0]} {index}".encode(), digest_size=16).digest()


def _spell(key: bytes) -> str:
    number = int.from_bytes(key, "big")
    return "".join(_DIGITS[number // 62**place % 62] for place in reversed(range(22)))
