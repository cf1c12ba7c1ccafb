"""The token in real Chromium."""

import queue
import stat
from pathlib import Path
from urllib.request import url2pathname

import pytest
from pages import cells, expect, state_only

import collector
from collector.cli import view
from collector.view.server import Viewer


@pytest.fixture
def ids(tmp_path):
    with collector.Writer(tmp_path) as writer:
        return [writer.write(state_only([1, 2, 3])).id for _ in range(2)]


@pytest.fixture
def profile(browser):
    with browser.new_context() as context:
        yield context


def opened(profile, url):
    page = profile.new_page()
    page.goto(url)
    return page


def expect_refusal(page):
    expect(page.locator("#status")).to_contain_text("address that `collector view` printed")


def test_a_bookmark_holds_no_token_and_works_in_this_browser_alone(
    browser, profile, serve, tmp_path, ids
):
    viewer = serve(tmp_path)
    bookmark = f"{viewer.origin}/#{ids[0]}/2"
    page = opened(profile, f"{viewer.url}#{ids[0]}/2")
    expect(cells(page, 0)).to_have_count(2)
    expect(page).to_have_url(bookmark)
    page.close()
    assert profile.cookies() == []  # Servers on other ports would get them.
    second = serve(tmp_path)
    for url in [second.url, f"{viewer.origin}/?token=outdated", bookmark]:
        expect(cells(opened(profile, url), 0)).to_have_count(2)
    with browser.new_context() as stranger:
        expect_refusal(page := opened(stranger, bookmark))
        expect(page.get_by_text("new token at each start")).to_have_count(2)
        expect(cells(page, 0)).to_have_count(0)


def test_after_a_restart_the_new_address_revives_open_tabs(profile, serve, tmp_path, ids):
    viewer = serve(tmp_path)
    old = opened(profile, viewer.url)
    expect(cells(old, 0)).to_have_count(2)
    with Viewer(collector.Dataset(tmp_path), 0) as restarted:
        viewer.token = restarted.token
    expect_refusal(old)
    opened(profile, viewer.url)
    expect(old.locator("#status")).to_have_text("Watching")


def test_open_keeps_the_token_off_the_browsers_command_line(
    profile, serve, tmp_path, ids, monkeypatch
):
    viewer, launched, home = serve(tmp_path), queue.SimpleQueue(), tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr("webbrowser.open", launched.put)
    with view._opened_in_browser(viewer.url):
        argument = launched.get(timeout=60)
        folder = Path(url2pathname(argument.removeprefix("file://"))).parent
        assert viewer.token not in argument and stat.S_IMODE(folder.stat().st_mode) == 0o700
        expect(cells(opened(profile, argument), 0)).to_have_count(2)
    assert not folder.exists()
