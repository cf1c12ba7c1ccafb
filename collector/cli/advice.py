"""The library's messages name Python's arguments. On the command line they name flags."""

import ast
import re
import shlex
from collections.abc import Collection

#: The arguments whose flag is not their name with dashes.
_FLAGS = {
    **{"source_format": "--from", "mapping": "--map", "ids": "--id", "layers": "--layer"},
    **{"dtypes": "--dtype", "codecs": "--codec", "roles": "--role", "max_lengths": "--max-length"},
}
#: Where a command has no such flag, a copy that `convert` makes with it does the same.
_OF_CONVERT = ("--rename", "--resize", "--role", "--columns", "--dtype")
_VALUE = r"""True|False|'[^']*'|"[^"]*"|-?\d[\d.]*(?<!\.)|\[[^\]]*\]|\{[^}]*\}"""
_ARGUMENT = re.compile(rf"(?<![^ (])([a-z_]+)=({_VALUE})?(?=[\s.,;:)]|$)")
_PHRASES = {
    # Many messages give both forms.
    rf"(--[\w-]+(?: [\w=,-]+)?`?) \((?:[a-z_]+=(?:{_VALUE})?|match_tags\([^)]*\))\)": r"\1",
    rf"\b[a-z_]+(?:=(?:{_VALUE})?)? \((--[\w-]+(?: [\w-]+)?)\)": r"\1",
    r"Give Dataset (?=rename|resize|roles)": "Use ",
    r"Give Dataset widen=[^;]*; or k": "K",
    r"open only the columns that agree \(columns=\)": "take only the columns that agree (columns=)",
    r"open them with Dataset\(mixed_fps=True\)": "pass mixed_fps=True",
    r'; on_error="skip" reads past it': "",
    r"Call refresh\(\)[^.]*\.": "Run the command again.",
    r"Leave them out with filter\(\), or prune them": "`collector prune --id` deletes them",
    r"as Dataset\.records has them": "as `collector view` shows them",
    r"\badd_layer\b": "Python's collector.add_layer",
    r"obs_type='ram'": "--env-option obs_type=ram",
    r"(?<=Name one with )ray": "--ray",
    r"max_lengths(?= allows)|(?<=Lower )max_lengths": "--max-length",
    r"(?<=the URL and )storage_options": "--storage-option",
    r"in storage_options, or with": "with",
    r"as one_hot,": "with one_hot=,",
}


def with_flags(message: str, flags: Collection[str]) -> str:
    """`flags` are those of the command that was run."""

    def typed(found: re.Match[str]) -> str:
        name, value = found.groups()
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        words = _words(f"--no-{flag[2:]}" if value == "False" else flag, value)
        if words and words[0] in flags:
            return shlex.join(words)
        if words and flag in _OF_CONVERT:
            return f"`collector convert {shlex.join(words)}`"
        return found[0]

    for phrase, instead in _PHRASES.items():
        message = re.sub(phrase, instead, message)
    return _ARGUMENT.sub(typed, message)


def _words(flag: str, text: str | None) -> list[str]:
    """What is typed for a value that Python spells so; nothing if it is no plain value."""
    if text in (None, "True", "False"):
        return [flag]
    try:
        value = ast.literal_eval(str(text).replace("{OLD:", "{'OLD':"))
    except (ValueError, SyntaxError):
        return []
    items = value if isinstance(value, list) else [value]
    if isinstance(value, dict):
        items = [f"{key}={_spelt(entry)}" for key, entry in value.items()]
    return [word for item in items for word in (flag, str(item))]


def _spelt(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return "..." if value is ... else str(value)
