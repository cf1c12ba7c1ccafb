import contextlib
import shutil
import threading

import pytest

import collector
from collector.view import table
from collector.view.server import Viewer

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture
def serve(monkeypatch):
    """Start a viewer of a folder, which looks at it on every request."""
    monkeypatch.setattr(table, "REFRESH_SECONDS", 0)
    with contextlib.ExitStack() as stack:

        def start(path, edit=False, **options):
            data = collector.Dataset(path, on_error="skip", **options)
            viewer = stack.enter_context(Viewer(data, 0, edit=edit))
            threading.Thread(target=viewer.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(viewer.shutdown)
            return viewer

        yield start


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def show(browser, serve):
    """Open a folder. The test also fails on a script error or a foreign request."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    errors, requests, origins = [], [], []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda note: "Failed to load" in note.text or errors.append(note.text))
    page.on("request", lambda request: requests.append(request.url))

    def start(path, address="", **options):
        viewer = serve(path, **options)
        origins.append(f"{viewer.origin}/")
        page.goto(viewer.url + address)
        return page

    yield start
    page.close()
    assert [error for error in errors if "willReadFrequently" not in error] == []  # Our reading.
    assert all(url.startswith(tuple(origins)) for url in requests)
