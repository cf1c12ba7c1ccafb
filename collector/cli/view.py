"""`collector view DIR`."""

import argparse
import contextlib
import gc
import os
import tempfile
import threading
import warnings
import webbrowser
from collections.abc import Iterator
from pathlib import Path

from collector import _args
from collector.cli import options
from collector.view.server import DEFAULT_PORT, Viewer

_CACHE_BYTES = 2**28
_OPENING_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", nargs="+", help="folders, shards or URLs")
    parser.add_argument(
        "--port",
        type=int,
        metavar="N",
        help=f"0 takes any free one (default: {DEFAULT_PORT}, or any if that is taken)",
    )
    parser.add_argument("--open", action="store_true", help="open the page in your browser")
    parser.add_argument("--edit", action="store_true", help="let the page tag and trim episodes")
    options.add_layers(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> int:
    # The page lists what was skipped.
    data = options.open_dataset(args, args.path, cache_bytes=_CACHE_BYTES, on_error="skip")
    warnings.filterwarnings("ignore", "The return is NaN")  # The page's figures leave those out.
    gc.freeze()  # The records stay to the end; walking them would delay the first table.
    with Viewer(data, args.port, edit=args.edit) as viewer, contextlib.suppress(KeyboardInterrupt):
        episodes = _args.counted(len(data), "episode")
        print(f"Showing {episodes} at {viewer.url} (Ctrl-C stops)", flush=True)
        with _opened_in_browser(viewer.url) if args.open else contextlib.nullcontext():
            viewer.serve_forever()
    return 0


@contextlib.contextmanager
def _opened_in_browser(url: str) -> Iterator[None]:
    """Through a private file, since every user of a machine can see a browser's command line.

    The file is in the home folder, the one place that a sandboxed browser (Ubuntu's) may read.
    """
    home = os.path.expanduser("~")
    folder = tempfile.TemporaryDirectory(
        prefix="collector-view-", dir=home if os.access(home, os.W_OK) else None
    )
    with folder:
        page = Path(folder.name, "open.html")
        page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}">')
        threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        tidying = threading.Timer(_OPENING_SECONDS, folder.cleanup)  # We may yet be killed.
        tidying.daemon = True
        tidying.start()
        yield
