"""`replay`: run the stored actions again, and compare what comes back."""

import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from collector._args import counted, to_numpy
from collector._types import Array, Arrays, Progress, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.errors import CollectorError, SchemaError, UsageError
from collector.formats.frames.codec import LOSSY
from collector.formats.frames.packets import psnr_of
from collector.index.listing import Sources
from collector.run.rebuild import EnvBuilder, describe_failure
from collector.schema import spaces
from collector.schema.columns import (
    HAS_OBSERVATION,
    Column,
    is_action,
    is_observation,
    is_text,
)
from collector.schema.environment import Environment
from collector.schema.padding import VARIABLE, Padded, stored_lengths
from collector.schema.records import Part
from collector.schema.values import as_array, flatten

_LISTED = 10
#: A lossy frame may be this many dB worse than the sample that was measured while writing.
_PSNR_MARGIN = 6.0
#: The most that is asked of it, and what is asked if nothing was measured.
_HIGHEST_PSNR, _UNMEASURED_PSNR = 36.0, 24.0


@dataclass(frozen=True)
class Difference:
    """The first row and column in which the episode at `index` differs from its replay."""

    index: int
    id: str
    row: int
    column: str
    detail: str

    def __str__(self) -> str:
        place = f"row {self.row}, column {self.column!r}"
        return f"Episode {self.index} ({self.id}) differs first in {place}: {self.detail}"


@dataclass
class ReplayReport:
    """Each episode's index is in exactly one of the first four fields.

    `skipped` gives the reason why a seeded episode was not replayed. `steps` counts those of the
    episodes that matched. `notes` names what was stored but left out of the environment.
    `lossy` has the least PSNR, in dB, that passed for a frame of each lossily stored column.
    """

    matched: list[int] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    unseeded: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)
    steps: int = 0
    tolerance: float = 0.0
    notes: list[str] = field(default_factory=list)
    lossy: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether there was a seeded episode, and every one of them matched."""
        return bool(self.matched) and not self.differences and not self.skipped

    def __str__(self) -> str:
        lines = [*self.notes, *map(str, self.differences[:_LISTED])]
        if (more := len(self.differences) - _LISTED) > 0:
            lines.append(f"... and {more:,} more.")
        for reason, count in Counter(self.skipped.values()).most_common(_LISTED):
            lines.append(f"Skipped {counted(count, 'episode')}: {reason}")
        if self.unseeded:
            lines.append(
                f"{counted(len(self.unseeded), 'episode')} cannot be replayed without a seed. "
                f"Record with reset(seed=...) before every episode."
            )
        counts = {"different": self.differences, "skipped": self.skipped, "unseeded": self.unseeded}
        total = len(self.matched) + sum(map(len, counts.values()))
        how = f"within {self.tolerance:g}" if self.tolerance else "exactly"
        for name, psnr in self.lossy.items():
            lines.append(
                f"Column {name!r} is stored lossily: a frame matches if its PSNR against the "
                f"replay is at least {psnr:.1f} dB."
            )
        how += " but for lossy frames" if self.lossy else ""
        rest = "".join(f", {len(found):,} {word}" for word, found in counts.items() if found)
        lines.append(
            f"{len(self.matched):,} of {counted(total, 'episode')} replayed {how} "
            f"({counted(self.steps, 'step')}){rest}."
        )
        return "\n".join(lines)


def replay(
    data: Dataset | Sources,
    env: str | Callable[..., gymnasium.Env] | None = None,
    *,
    env_options: Mapping[str, Any] | None = None,
    indices: Iterable[int] | None = None,
    columns: Iterable[str] | None = None,
    tolerance: float = 0.0,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> ReplayReport:
    """Reset to each episode's seed, send its actions, and report the first value that differs.

    Observations, rewards and endings are compared, after the rounding that storing them did.
    If the environment of no episode can be built, that is an error and not a report.

    Args:
        env: A descriptor for `collector.envs.make`, or a function that returns an environment.
            By default it is built from what the dataset stores, but a dataset is not trusted to
            name code: only a registered id, dmc: or atari:, plain arguments and Gymnasium's own
            wrappers are taken from it.
        env_options: Keyword arguments for the environment, over the stored ones.
        indices: Replay only these episodes.
        columns: Compare only these, and the endings. `info/...` is compared only if named here.
        tolerance: The absolute difference that a number may show.
        progress: Called with the steps done and their total.
    """
    if not isinstance(env, str | None) and not callable(env):
        raise UsageError(f"env must be a descriptor or a function that builds one, got {env!r}.")
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise UsageError(f"tolerance must be a number of 0 or more, got {tolerance!r}.")
    if not isinstance(indices, Iterable | None):
        raise UsageError(f"indices must be a list of episode numbers, got {indices!r}.")
    if not isinstance(data, Dataset):
        data = Dataset(data, cache_bytes=0, storage_options=storage_options)
    if not len(data):
        raise UsageError(
            f"{view_of(data).where} has no episode to replay. Subfolders are not searched."
        )
    report = ReplayReport(tolerance=float(tolerance))
    chosen = [view_of(data).episode(i) for i in (range(len(data)) if indices is None else indices)]
    groups: dict[Environment | None, dict[int, StoredEpisode]] = {}
    for index, episode in {episode.position: episode for episode in chosen}.items():
        if episode.part.seed is None:
            report.unseeded.append(index)
        elif episode.part.group is not None and env is None:
            report.skipped[index] = (
                "One agent's actions cannot replay a game. If it played alone, give --env."
            )
        else:
            groups.setdefault(episode.part.environment, {})[index] = episode
    total = sum(episode.rows - 1 for group in groups.values() for episode in group.values())
    player = _Player(data, _compared(data, columns), report, total, progress)
    builder = EnvBuilder(None if callable(env) else env, env_options or {})
    failures = []
    for stored, group in groups.items():
        try:
            built = env(**env_options or {}) if callable(env) else builder.build(stored)
            if not isinstance(built, gymnasium.Env):
                raise UsageError(f"env must return a gymnasium.Env, got {type(built).__name__}.")
        except Exception as error:
            failures.append(_as_ours(error))
            report.skipped |= dict.fromkeys(group, describe_failure(failures[-1]))
            continue
        with contextlib.closing(built):
            for index, episode in group.items():
                player.play(built, index, episode)
    if failures and len(failures) == len(groups):
        raise failures[0]
    report.matched.sort()
    report.differences.sort(key=lambda difference: difference.index)
    report.notes = list(builder.notes)
    return report


def _as_ours(error: Exception) -> CollectorError:
    if isinstance(error, CollectorError):
        return error
    ours = UsageError(
        f"Building the environment failed ({describe_failure(error)}). Check --env and "
        f"--env-option, and that the packages are those that recorded the dataset."
    )
    ours.__cause__ = error
    return ours


def _compared(data: Dataset, names: Iterable[str] | None) -> list[Column]:
    columns = view_of(data).columns(names)
    usual = [c for c in columns if is_observation(c)] + [c for c in columns if c.name == "reward"]
    if names is None:
        return usual
    for column in columns:
        if column not in usual and not column.name.startswith("info/"):
            raise UsageError(
                f"Column {column.name!r} cannot be compared. Name observations, 'reward' or "
                f"'info/...'; endings are always compared."
            )
    return columns


class _Player:
    """Replays episodes into a report."""

    def __init__(
        self,
        data: Dataset,
        compared: Sequence[Column],
        report: ReplayReport,
        total: int,
        progress: Progress | None,
    ) -> None:
        self._compared, self._report = compared, report
        self._done, self._total, self._progress = 0, total, progress
        present = view_of(data).index.columns.values()
        self._read = [*compared, *(c for c in present if _has_effect_on_env(c.name))]
        self._with_info = any(column.name.startswith("info/") for column in compared)

    def play(self, env: gymnasium.Env, index: int, episode: StoredEpisode) -> None:
        report = self._report
        try:
            found = self._first_difference(env, episode)
        except _Failure as failure:
            report.skipped[index] = str(failure)
        else:
            if found:
                report.differences.append(Difference(index, episode.part.id, *found))
            else:
                report.matched.append(index)
                report.steps += episode.rows - 1
        self._done += episode.rows - 1
        if self._progress:
            self._progress(self._done, self._total)

    def _rows(self, episode: StoredEpisode) -> Iterator[tuple[int, Arrays]]:
        try:
            for start, arrays in episode.pieces(self._read, 0, episode.rows):
                if self._progress:
                    self._progress(self._done + max(start - 1, 0), self._total)
                for i in range(max(map(len, arrays.values()), default=episode.rows)):
                    yield start + i, {name: array[i, ...] for name, array in arrays.items()}
        except CollectorError as error:
            raise _Failure(describe_failure(error)) from error

    def _psnr_floors(self, episode: StoredEpisode) -> dict[str, float]:
        floors, stated = {}, self._report.lossy
        try:
            for column in self._compared:
                if any(reader.format.codec in LOSSY for reader in episode.frames(column)):
                    psnr = episode.psnr(column)
                    floor = _UNMEASURED_PSNR if psnr is None else psnr - _PSNR_MARGIN
                    floor = floors[column.name] = min(floor, _HIGHEST_PSNR)
                    stated[column.name] = min(floor, stated.get(column.name, floor))
        except CollectorError as error:
            raise _Failure(describe_failure(error)) from error
        return floors

    def _first_difference(
        self, env: gymnasium.Env, episode: StoredEpisode
    ) -> tuple[int, str, str] | None:
        space, floors = env.observation_space, self._psnr_floors(episode)
        for row, stored in self._rows(episode):
            values: dict[str, Any] = {}
            action = stored_action(env.action_space, "action", stored) if row else None
            try:
                if row:
                    observation, reward, terminated, truncated, info = env.step(action)
                else:
                    observation, info = env.reset(seed=episode.part.seed)
                    terminated = truncated = False
                values.update(
                    observation_leaves(space, spaces.root_name(space), observation, stored)
                )
                values["reward"] = reward if row else np.zeros_like(stored.get("reward", 0))
                values.update(flatten(info, "info/") if self._with_info else ())
            except Exception as error:
                detail = f"the environment raised {describe_failure(error)}"
                return row, "action" if row else "is_first", detail
            for column in self._compared:
                name = column.name
                if is_observation(column) and not stored.get(HAS_OBSERVATION, True):
                    continue
                if name not in values and not column.optional:
                    return row, name, "the environment has no such observation"
                value = values.get(name, np.zeros_like(stored[name]))
                unlike = compare_value(name, stored[name], value, self._report.tolerance)
                if unlike and name in floors:
                    unlike = _compare_lossy(stored[name], value, floors[name], unlike)
                if unlike:
                    return row, name, unlike
            if ending := _compare_ending(episode.part, row, bool(terminated), bool(truncated)):
                return row, *ending
        return None


class _Failure(Exception):
    """An episode cannot be replayed, through no fault of the environment."""


def _has_effect_on_env(name: str) -> bool:
    return is_action(name) or name == HAS_OBSERVATION


def observation_leaves(
    space: gymnasium.Space[Any], name: str, value: Any, stored: Arrays | None = None
) -> Iterator[tuple[str, Any]]:
    """A value of varying size is padded as in the row `stored`, if that has it."""
    members = spaces.children(space)
    if isinstance(space, VARIABLE) and stored and (padding := _padding(space, name, stored)):
        yield from padding.pad(value).items()
    elif members is None:
        yield name, value
    for key, member in members or ():
        yield from observation_leaves(member, spaces.child_name(name, key), value[key], stored)


def _padding(space: gymnasium.Space[Any], name: str, stored: Arrays) -> Padded | None:
    try:
        return Padded(space, name, stored_lengths(stored))
    except SchemaError:
        return None


def stored_action(space: gymnasium.Space[Any], name: str, stored: Arrays) -> Any:
    if (members := spaces.children(space)) is not None:
        parts = {
            key: stored_action(one, spaces.child_name(name, key), stored) for key, one in members
        }
        return parts if isinstance(space, gymnasium.spaces.Dict) else tuple(parts.values())
    padding = _padding(space, name, stored) if isinstance(space, VARIABLE) else None
    if padding and stored.keys() >= padding.spaces.keys():
        return padding.restore(stored)
    if name not in stored:
        raise _Failure(f"The environment needs the column {name!r}, which the dataset lacks.")
    if isinstance(space, gymnasium.spaces.Text):
        return str(stored[name])
    return stored[name][()] if isinstance(space, gymnasium.spaces.Discrete) else stored[name].copy()


def compare_value(name: str, stored: Array, value: Any, tolerance: float) -> str | None:
    """Say how a value differs from the stored one. NaN equals NaN."""
    try:
        found = as_array(name, value)
    except CollectorError:
        return f"the environment gave a {type(value).__name__}"
    text = is_text(stored)
    if found.shape != stored.shape or is_text(found) != text:
        return f"stored {stored.dtype} {stored.shape}, replayed {found.dtype} {found.shape}"
    with np.errstate(all="ignore"):
        if stored.dtype.kind == "f":
            found = found.astype(stored.dtype, copy=False)
        if not text and found.dtype == stored.dtype and found.tobytes() == stored.tobytes():
            return None
        unlike = np.asarray((found != stored) & ((found == found) | (stored == stored)))
        gaps = np.zeros(stored.shape) if text else np.abs(found.astype(float) - stored)
        if tolerance and not text:
            unlike = unlike & ~(gaps <= tolerance)
    if not unlike.any():
        return None
    at = np.unravel_index(unlike.argmax(), unlike.shape)
    old, new = (repr(str(array[at])[:200]) if text else str(array[at]) for array in (stored, found))
    if stored.size == 1:
        return f"stored {old}, replayed {new}"
    most = "" if text else f", by up to {gaps[unlike].max():.3g}"
    return (
        f"stored {old}, replayed {new} at {list(map(int, at))}; {unlike.sum():,} of "
        f"{stored.size:,} values differ{most}"
    )


def _compare_lossy(stored: Array, value: Any, floor: float, exactly: str) -> str | None:
    found = to_numpy(value)
    if found.shape != stored.shape or found.dtype.kind not in "iuf":
        return exactly
    psnr = psnr_of(float(np.square(found.astype(float) - stored).mean()))
    return None if psnr >= floor else f"its PSNR is {psnr:.1f} dB, below {floor:.1f}; {exactly}"


def _compare_ending(
    part: Part, row: int, terminated: bool, truncated: bool
) -> tuple[str, str] | None:
    if row < part.stop - 1:
        if terminated or truncated:
            how = "terminated" if terminated else "was truncated"
            return "is_last", f"the replay {how} here, but the stored episode goes on"
        return None
    if part.terminated not in (None, terminated):
        return "is_terminal", f"stored {part.terminated}, replayed {terminated}"
    if part.truncated not in (None, truncated):
        return "is_last", f"stored truncated={part.truncated}, replayed truncated={truncated}"
    return None
