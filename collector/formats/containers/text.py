"""Turning the bytes of a user's file into text."""

import codecs
import io
from collections.abc import Iterable, Iterator

import webencodings

from collector.errors import ConversionError, UsageError


def encoding_named(name: str | None) -> webencodings.Encoding:
    """UTF-8 for None. A name is one that browsers know, or one that Python does."""
    if name is None:
        return webencodings.UTF8
    try:
        if found := webencodings.lookup(name):
            return found
        "".encode(name)  # Some of Python's codecs are not for text.
        return webencodings.Encoding(name, codecs.lookup(name))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UsageError(
            f"--encoding (encoding=) must name a text encoding, such as windows-1252, "
            f"windows-1251, shift_jis or gbk; got {name!r}."
        ) from None


def decoded(blocks: Iterable[bytes], encoding: str | None, where: object) -> Iterator[str]:
    """The text, in pieces that are not empty. A byte order mark goes before `encoding`."""
    decoder, line = webencodings.IncrementalDecoder(encoding_named(encoding), "strict"), 1
    for block, final in _with_end(blocks):
        try:
            text = decoder.decode(block, final)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise ConversionError(
                f"{where}, line {line} is not {decoder.encoding.name} text. Save the file as "
                "UTF-8, or convert it with --encoding (encoding=) and the name of its encoding, "
                "such as windows-1252, windows-1251, shift_jis or gbk."
            ) from None
        if (at := text.find("\0")) >= 0:
            line += text.count("\n", 0, at)
            raise ConversionError(
                f"{where}, line {line} holds NUL characters, which are no text. Remove them; or, "
                "if the file is UTF-16, convert it with --encoding (encoding=) utf-16le or "
                "utf-16be."
            )
        line += text.count("\n")
        if text:
            yield text


def _with_end(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    yield from ((block, False) for block in blocks)
    yield b"", True


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """Each line with its ending, which is LF, CR or both."""
    held: list[str] = []
    for piece in pieces:
        held.append(piece)
        if "\n" in piece or "\r" in piece:
            *whole, last = io.StringIO("".join(held), newline="")
            yield from whole
            held = [last]  # It may go on, if only with the LF after its CR.
    yield from io.StringIO("".join(held), newline="")
