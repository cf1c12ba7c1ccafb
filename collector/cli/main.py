"""`collector COMMAND`. Each command is a module with `add_arguments` and `run`."""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from collector._redaction import redact
from collector._version import __version__
from collector.cli.advice import with_flags
from collector.errors import CollectorError

COMMANDS = {
    "collect": "record episodes from an environment",
    "info": "show a dataset's columns, counts and sizes",
    "verify": "check every byte of a dataset",
    "convert": "convert, merge, import or export datasets",
    "link": "let lerobot-train read a dataset or a view in place",
    "split": "copy a dataset into a training and a test folder",
    "compact": "join small HDF5 or Parquet shards",
    "prune": "delete old or named episodes",
    "tag": "set tags on stored episodes",
    "describe": "show or fill in a dataset's card",
    "layers": "list or remove a dataset's layers",
    "freeze": "print a fingerprint, and note the content for verify",
    "view": "browse a dataset in the browser",
    "video": "write an episode as mp4, GIF or a contact sheet",
    "replay": "run the stored actions again and compare",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A mistyped --storage-option is repeated in the message, and its value may be a key.
        message = re.sub(r"(?<=\w=)(?!VALUE\b)\S+", "***", redact(message))
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def parser_for(words: list[str]) -> tuple[argparse.ArgumentParser, list[str]]:
    """The parser of the command that the words begin with, and that command's flags."""
    parser = _Parser(prog="collector", description="Record, store and replay episodes.")
    parser.add_argument("--version", action="version", version=f"collector {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    flags: list[str] = []
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if words[:1] == [name]:  # Only the chosen command pays for its imports.
            module = importlib.import_module(f"collector.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            flags = re.findall(r"--[a-z-]+", command.format_help())
    return parser, flags


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure is one line on standard error."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser, flags = parser_for(words)
    args = parser.parse_args(words)
    if args.command is None:
        parser.print_help()
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *more, **named: _say("warning", message, flags)
            status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CollectorError, OSError) as error:
        _say("error", error, flags)
        return 1
    except KeyboardInterrupt:
        print("collector: interrupted", file=sys.stderr)
        return 130


def _say(kind: str, message: object, flags: list[str]) -> None:
    line = " ".join(piece.strip() for piece in str(message).splitlines())
    print(f"collector: {kind}: {with_flags(line, flags)}", file=sys.stderr)
