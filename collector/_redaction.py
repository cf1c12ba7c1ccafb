"""Keeping keys and tokens out of paths, messages and logs."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

HIDDEN = "***"
#: In these URLs, what stands before the "@" names the place: a container, bucket or repository.
_PLACE = (
    "(?:" + "|".join(f"(?<={s}://)" for s in ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "hf"))
) + r")[^/\s:@]*@|(?<=github://)[^/\s@]*@"
#: A password may hold slashes, so a colon that starts no port number marks a user part too.
_USER = re.compile(
    rf"(?<=://)(?!{_PLACE})" + r"(?:[^/\s]*|(?!arn:|\[)[^/\s:]*:(?!:|\d{1,5}/)[^@\s]*)@"
)
_QUERY = re.compile(r"\?[^\s'\"=/]*=[^\s'\"]*")
_SIGNED = re.compile(
    r"((?:Credential=|Signature[=:]|AWSAccessKeyId[=>]|security-token['\"]?[=:])\s*b?['\"]?)"
    r"[^\s'\"&,<]+",
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"key(_?id)?$|secret|token|passw|passphrase|credential|user(name)?$|auth|cookie|connection_str",
    re.IGNORECASE,
)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_LOGGING_LIBRARIES = ("aiobotocore", "botocore", "fsspec", "s3fs")
_NEVER_PART_OF_A_WORD = 12

#: Every secret that this process was given.
_known: set[str] = set()


class Url(NamedTuple):
    """`user` has no "@", and `query` keeps its "?"."""

    shown: str
    user: str
    query: str


def split_url(url: str) -> Url:
    """Take the user part and the query out of a URL."""
    user = _USER.search(url)
    url = _USER.sub("", url)
    query = re.search(r"\?.*" if re.search(r"\bhttps?://", url) else r"\?[^=/]*=.*", url)
    shown = url[: query.start()] if query else url
    return Url(shown, user[0][:-1] if user else "", query[0] if query else "")


def remember(*values: str, options: Mapping[str, Any] | None = None) -> None:
    """Have `redact` hide these values, and those of the options whose names suggest a secret."""
    _known.update(filter(None, (*values, *_secrets(options or {}, False))))


def _secrets(value: Any, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield value


def redact(text: str) -> str:
    """Return foreign text without known secrets, signatures, and the users and queries of URLs."""
    secrets = {*_known, *filter(None, map(os.environ.get, _SECRET_VARIABLES))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _NEVER_PART_OF_A_WORD:
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, text)
    return _SIGNED.sub(rf"\1{HIDDEN}", _QUERY.sub("", _USER.sub("", text)))


def describe(error: BaseException) -> str:
    """One safe line on an error of another library."""
    text = redact(" ".join(str(error).split()))[:400].rstrip(".")
    return text or type(error).__name__


def filter_logs() -> None:
    """Redact what the storage libraries log: at DEBUG they print each request's headers."""
    for name in [*sys.modules, *logging.root.manager.loggerDict]:
        if name.partition(".")[0] in _LOGGING_LIBRARIES:
            logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except Exception:
        message = str(record.msg)
    if record.exc_info:
        message += f"\n{logging.Formatter().formatException(record.exc_info)}"
    record.msg, record.args, record.exc_info = redact(message), None, None
    return True
