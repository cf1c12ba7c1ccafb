"""`mapping=` for a source that is no table: other parts for the columns that an importer found."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from collector.errors import ConversionError
from collector.formats.containers.lazy import Columns, LazyColumn, length, view
from collector.formats.containers.path import natural_key
from collector.schema.meaning import HAS_OBSERVATION, is_action
from collector.sources.align import Steps
from collector.sources.states import joined
from collector.sources.table.mapping import Stated, fold, patterns

#: These parts say how an episode ended, and become no column.
ENDINGS = ("terminated", "truncated")
#: These say where episodes begin and end, which only the table reader lets the user decide.
BOUNDARIES = ("episode", "step", "is_first", "done")
#: The fields of `Steps` that are dicts of columns.
_FIELDS = ("observations", "actions", "infos", "outcomes", "before")


def _is_observation(name: str) -> bool:
    return name.partition("/")[0] not in ("action", "reward", "info", "next", HAS_OBSERVATION)


def _spellings(name: str) -> set[str]:
    """The name of an imported column, and those that it may have had in its source."""
    top, slash, rest = name.partition("/")
    if top == "action":
        found = [f"{group}{slash}{rest}" for group in ("actions", "acts")]
    elif name == "reward":
        found = ["rewards", "rews", "next/reward"]
    elif top == "info":
        found = [f"{group}{rest}" for group in ("", "infos/", "next/")]
    else:
        inside = slash + rest if top == "observ" else f"/{name}"
        found = [group + inside for group in ("obs", "observation", "observations", "data")]
    return set(map(_folded, (name, *found)))


def _folded(name: str) -> str:
    return fold(name).replace(".", "/")


def find(names: Iterable[str], part: str, value: str | Sequence[str], where: str) -> list[str]:
    """Those of `names` that the mapping gives for a part. A group stands for all that is in it."""
    spelt, found = {name: _spellings(name) for name in sorted(names, key=natural_key)}, []
    for pattern in patterns(value):
        wanted = _folded(pattern)
        exact = [name for name, spellings in spelt.items() if wanted in spellings]
        if len(exact) > 1:
            ways = (f"obs/{name}" if _is_observation(name) else name for name in exact)
            raise ConversionError(
                f"{where}: {pattern!r}, which the mapping gives for {part!r}, may be several "
                f"columns. Write one of {', '.join(ways)}."
            )
        matches = exact or [
            name
            for name, spellings in spelt.items()
            if fnmatch.filter(spellings, wanted) or fnmatch.filter(spellings, f"{wanted}/*")
        ]
        if not matches:
            raise ConversionError(
                f"{where} has no column {pattern!r}, which the mapping gives for {part!r}. Its "
                f"columns are: {', '.join(spelt)}."
            )
        found += matches
    return found


def remapped(
    steps: Steps, mapping: Stated, where: str, notes: list[str]
) -> tuple[Steps, dict[str, list[str]]]:
    """The steps with the mapping's parts, and for each part the columns that it is made of.

    Nothing is left out: a column whose part goes to another one becomes an info.
    """
    fields: dict[str, Columns] = {field: dict(getattr(steps, field)) for field in _FIELDS}
    fields["outcomes"] |= {} if steps.reward is None else {"reward": steps.reward}
    home = {name: field for field, columns in fields.items() for name in columns}
    columns = {name: fields[field][name] for name, field in home.items()}
    sources = {part: find(columns, part, value, where) for part, value in mapping.items()}
    notes += [f"Mapped: {part}={','.join(names)}." for part, names in sources.items()]

    for name, field in home.items():
        new_parts = [part for part, names in sources.items() if name in names]
        displaced = name in sources or (is_action(name) and any(map(is_action, sources)))
        if displaced or any(_moves(name, part) for part in new_parts):
            del fields[field][name]
        if displaced and not new_parts:
            if (info := f"info/{name}") in columns or info in sources:
                raise ConversionError(
                    f"{where}: the mapping replaces {name!r}, which cannot be kept as {info!r}. "
                    f"Give it a name with --map info/NAME={name}."
                )
            fields["infos" if field == "observations" else field][info] = columns[name]
            notes.append(f"The source's own {name} is kept as {info}.")

    final = {name: rows for name, rows in (steps.final or {}).items() if name not in sources}
    for part, names in sorted(sources.items(), key=lambda item: item[0].startswith("next/")):
        if not names:
            continue
        column = _stacked(columns, names, part, where)
        if part.startswith("next/"):
            name = _check_next(part, column, fields["observations"], where)
            final[name] = view(column, length(column) - 1, length(column))
            continue
        field = _field_of(part, home[names[0]])
        if field == "observations" and any(
            length(c) > length(column) for c in steps.observations.values()
        ):
            raise ConversionError(
                f"{where}: {', '.join(names)} has fewer rows than the observations, so it cannot "
                f"be the observation {part!r}. Map it to info/{part}."
            )
        fields[field][part] = column
        if steps.final is not None and steps.final.keys() >= set(names):
            final[part] = _stacked(steps.final, names, part, where)
    lacking = fields["observations"].keys() - final.keys()
    if final and lacking:
        notes.append(f"Not carried: the final observations, since {min(lacking)} has none.")
    reward = fields["outcomes"].pop("reward", None)
    return Steps(
        **fields, reward=reward, final=None if lacking else final, needs_actions=True
    ), sources


def _moves(name: str, part: str) -> bool:
    """Whether a column leaves its place for a part. Otherwise it plays both."""
    if name.startswith("info/"):
        return True
    return _is_observation(name) and (_is_observation(part) or part.startswith("info/"))


def _field_of(part: str, origin: str) -> str:
    """An info goes on moving with what it moved with in the field that it comes from."""
    if part.startswith("info/"):
        return "infos" if origin == "observations" else origin
    if part == "reward":
        return "outcomes"
    return "actions" if is_action(part) else "observations"


def _stacked(columns: Columns, names: Sequence[str], part: str, where: str) -> LazyColumn:
    if len(names) == 1:
        return columns[names[0]]
    for name in names:
        if columns[name].dtype.kind == "U" or len(columns[name].shape) > 2:
            raise ConversionError(
                f"{where}: {name!r} cannot be part of the vector {part!r}, as it is not a number "
                "or a vector. Give it a name of its own with --map."
            )
    # An observation may have one row more than an action.
    rows = min(length(columns[name]) for name in names)
    return view(joined(columns, names), 0, rows)


def _check_next(
    part: str, column: LazyColumn, observations: Mapping[str, LazyColumn], where: str
) -> str:
    name = part.removeprefix("next/")
    if name not in observations or observations[name].shape != column.shape:
        raise ConversionError(
            f"{where}: the mapping's {part!r} has shape {column.shape}, so it needs an observation "
            f"{name!r} of that shape. The observations are: {', '.join(observations)}."
        )
    return name
