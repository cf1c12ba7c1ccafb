import contextlib
import threading

import pytest

import collector
from collector.view import table
from collector.view.server import Viewer


@pytest.fixture
def serve(monkeypatch):
    """Start a viewer of a folder, which looks at it on every request."""
    monkeypatch.setattr(table, "REFRESH_SECONDS", 0)
    with contextlib.ExitStack() as stack:

        def start(path):
            data = collector.Dataset(path, on_error="skip")
            viewer = stack.enter_context(Viewer(data, 0))
            threading.Thread(target=viewer.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(viewer.shutdown)
            return viewer

        yield start
