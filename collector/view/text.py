"""Metadata and error messages as the page shows them."""

import re
from typing import Any

import orjson

#: The clauses of the library's messages that only a Python caller can follow.
_PYTHON_ADVICE = re.compile(
    r'; on_error="skip" reads past it|, or open only the columns that agree \(columns=\)'
    r"| Call refresh\(\) to see what is there now\."
)


def for_page(error: object) -> str:
    return _PYTHON_ADVICE.sub("", str(error)).encode(errors="replace").decode()


def as_text(value: Any) -> str:
    """Text as it is, a list of texts with semicolons between them, and the rest as JSON."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return "; ".join(value)
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
