"""Which column of a table plays which part."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, length
from collector.formats.containers.path import natural_key
from collector.schema.meaning import is_action

#: The parts that have a meaning of their own, and the names that are taken for them unasked.
ROLES = {
    "episode": (
        *("episode", "episode_id", "episode_index", "episode_idx", "ep", "ep_id", "ep_idx"),
        *("eps_id", "trajectory", "trajectory_id", "traj", "traj_id"),
    ),
    "step": ("step", "step_index", "step_idx", "timestep", "frame_index"),
    "is_first": ("is_first", "episode_start", "episode_starts"),
    "done": ("done", "dones", "is_last", "terminal", "terminals"),
    "terminated": ("terminated", "terminateds", "terminations", "is_terminal"),
    "truncated": ("truncated", "truncateds", "truncations", "timeout", "timeouts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "action": ("action", "actions", "act", "acts"),
    "has_observation": ("has_observation",),
}
_OBSERVATION = ("observ", "obs", "observation", "observations")
_ROW_NUMBERS = re.compile(r"Unnamed: \d+|__index_level_\d+__|index")
_NUMBERED = re.compile(r"(.*?[^\d\s_.\[/-])[\s_.\[-]*(\d+)\]?")

Stated = Mapping[str, str | Sequence[str]]


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def patterns(value: str | Sequence[str]) -> list[str]:
    return [
        item.strip() for item in (value.split(",") if isinstance(value, str) else value) if item
    ]


class ColumnRoles:
    """`columns` maps each part (`action`, `observ`, `next/observ`, ...) to its values.

    `sources` names the table's columns behind each part; several are stacked into a vector.
    """

    def __init__(
        self,
        table: Columns,
        stated: Stated,
        where: str,
        *,
        needs_action: bool = True,
        apart: Sequence[str] = (),
    ) -> None:
        """`apart` are further parts that are no observations."""
        self._table, self._where, self._apart = table, where, apart
        self._groups = _groups(list(table))
        self.sources: dict[str, list[str]] = {}
        for part, value in stated.items():
            self._assign(part, self._find(part, value))
        for role, names in ROLES.items():
            if not any(part.partition("/")[0] == role for part in stated):
                self._assign(role, self._default(role, names))
        if needs_action and not any(map(is_action, self.sources)):
            raise ConversionError(
                f"{where} has no column named 'action'. Name it with --map action=COLUMN. Its "
                f"columns are: {self._listing()}."
            )
        if not self.observations():
            self._assign_the_rest()
        self._pair_next()
        unused = [name for name in table if name not in self._used()]
        self.notes = left_out(unused, "not in the mapping")
        self.notes.append(f"Columns: {', '.join(map(self._describe, self.sources))}.")
        self.keys = [table[name] for name in self.sources.get("episode", ())]
        self.columns = {part: self._stack(part) for part in self.sources if part != "episode"}

    def observations(self) -> list[str]:
        special = {*ROLES, "info", "next", *self._apart}
        return [part for part in self.sources if part.partition("/")[0] not in special]

    def _used(self) -> set[str]:
        return {name for names in self.sources.values() for name in names}

    def _listing(self) -> str:
        return ", ".join([*self._table][:40]) + ", ..." * (len(self._table) > 40)

    def _describe(self, part: str) -> str:
        names = self.sources[part]
        shown = ",".join(names) if len(names) < 4 else f"{names[0]}..{names[-1]}"
        return part if shown == part else f"{part}={shown}"

    def _assign(self, part: str, found: dict[str, list[str]]) -> None:
        """`found` has the key "" for a plain column, and a path for each nested one."""
        for path, names in found.items():
            nested = path if part == "observ" and not path.isdigit() else f"{part}/{path}"
            self.sources[nested if path else part] = names

    def _lookup(self, name: str) -> dict[str, list[str]]:
        if name in self._table:
            return {"": [name]}
        for same in (lambda text: text, fold):
            for key in self._table:
                if same(key) == same(name):
                    return {"": [key]}
            for key, names in self._groups.items():
                if same(key) == same(name):
                    return {"": names}
        tree = {key: key.partition("/") for key in self._table}
        return {path: [key] for key, (top, _, path) in tree.items() if fold(top) == fold(name)}

    def _find(self, part: str, value: str | Sequence[str]) -> dict[str, list[str]]:
        if isinstance(value, str) and value and (found := self._lookup(value)):
            return found
        names: list[str] = []
        for pattern in patterns(value):
            matches = self._lookup(pattern).get("") or sorted(
                [n for n in self._table if fnmatch.fnmatchcase(n, pattern)]
                or [n for n in self._table if fnmatch.fnmatchcase(fold(n), fold(pattern))],
                key=natural_key,
            )
            if not matches:
                raise ConversionError(
                    f"{self._where} has no column {pattern!r}, which the mapping gives for "
                    f"{part!r}. Its columns are: {self._listing()}."
                )
            names += matches
        return {"": names} if names else {}

    def _default(self, part: str, names: Sequence[str]) -> dict[str, list[str]]:
        used = self._used()
        candidates = [
            found
            for found in map(self._lookup, names)
            if found and not any(used.intersection(columns) for columns in found.values())
        ]
        if len(candidates) > 1:
            one, other = (next(iter(found.values()))[0] for found in candidates[:2])
            raise ConversionError(
                f"{self._where}: both {one!r} and {other!r} could be the {part}. Say which with "
                f"--map {part}=COLUMN."
            )
        return candidates[0] if candidates else {}

    def _assign_the_rest(self) -> None:
        """Other columns are observations, or infos beside a column that is named as one."""
        self._assign("observ", self._default("observ", _OBSERVATION))
        prefix = "info/" if self.observations() else ""
        grouped = {name: group for group, names in self._groups.items() for name in names}
        used = self._used()
        for name in self._table:
            group = grouped.get(name, name)
            members = self._groups.get(group, [name])
            is_next = re.match(r"(next|new)[_./]|.*_next$", fold(group))
            if not (used.intersection(members) or is_next or _ROW_NUMBERS.fullmatch(name)):
                bare = re.sub(r"^infos?/", "", group)
                # A column never takes a part that the mapping has given to another, or to none.
                is_info = bare != group or group in ROLES or group in self.sources
                self.sources.setdefault(f"info/{bare}" if is_info else prefix + group, members)
                used.update(members)

    def _pair_next(self) -> None:
        folded = {fold(name): name for name in self._table}
        for part in self.observations():
            for form in ("next_{}", "{}_next", "new_{}", "next.{}", "next/{}"):
                names = [folded.get(fold(form.format(name))) for name in self.sources[part]]
                if all(names):
                    self.sources.setdefault(f"next/{part}", [name for name in names if name])

    def _stack(self, part: str) -> LazyColumn:
        columns = [self._table[name] for name in self.sources[part]]
        if len(columns) == 1:
            return columns[0]
        for name, column in zip(self.sources[part], columns, strict=True):
            if column.dtype.kind == "U" or len(column.shape) > 2:
                raise ConversionError(
                    f"{self._where}: {name!r} cannot be part of the vector {part!r}, as it is not "
                    "a number or a vector. Give it a name of its own with --map."
                )
        dtype = np.result_type(*{column.dtype for column in columns})
        width = sum((*column.shape, 1)[1] for column in columns)

        def read(start: int, stop: int) -> Array:
            pieces = [column[start:stop].reshape(stop - start, -1) for column in columns]
            masked = any(isinstance(piece, np.ma.MaskedArray) for piece in pieces)
            return (np.ma.hstack(pieces) if masked else np.hstack(pieces)).astype(dtype, copy=False)

        return Lazy((length(columns[0]), width), dtype, read)


def _groups(names: list[str]) -> dict[str, list[str]]:
    """`obs_0`, `obs_1`, ... as the vector `obs`."""
    numbered: dict[str, dict[int, str]] = {}
    for name in names:
        if (match := _NUMBERED.fullmatch(name)) and not _ROW_NUMBERS.fullmatch(name):
            numbered.setdefault(match[1], {})[int(match[2])] = name
    return {
        group: [members[index] for index in sorted(members)]
        for group, members in numbered.items()
        if group not in names and min(members) <= 1 and max(members) - min(members) < len(members)
    }
