"""The record of each part of an episode that is stored one part after another."""

from typing import NamedTuple

from collector._types import Array, JsonObject
from collector.schema.environment import Environment
from collector.schema.records import Ending, Part, sum_rewards


class Stored(NamedTuple):
    """What has been handed over of one episode: its first `rows` rows."""

    id: str
    created: int
    seed: int | None
    group: str | None
    environment: Environment | None
    rows: int = 0
    revision: int = 0
    total_reward: float = 0.0
    #: Whether the next row repeats a stored one, so that its reward is in `total_reward` already.
    repeats_row: bool = False

    def add(
        self, rewards: Array, metadata: JsonObject, ending: Ending | None
    ) -> tuple[Part, "Stored"]:
        """Return the part of the next rows, which have these rewards, and the state after it."""
        key, created, seed, group, environment, start, revision, total, repeats_row = self
        total += sum_rewards(rewards[1:] if repeats_row else rewards)
        rows, (terminated, truncated) = len(rewards), ending or (False, False)
        last = ending is not None
        # This runs for every episode, and a NamedTuple's own constructor takes twice as long.
        fields = key, created, start, rows, last, revision, total, terminated, truncated
        part = tuple.__new__(Part, (*fields, seed, group, metadata, environment))
        after = key, created, seed, group, environment, start + rows, revision, total, False
        return part, tuple.__new__(Stored, after)

    def without_last_row(self) -> "Stored":
        """For a late annotation: the next part repeats the last row, as a newer revision."""
        return self._replace(rows=self.rows - 1, revision=self.revision + 1, repeats_row=True)
