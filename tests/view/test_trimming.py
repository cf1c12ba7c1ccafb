"""Marking ranges in real Chromium, with real keys and a real mouse."""

import numpy as np
import pytest
from pages import expect, panel, state_only

import collector


@pytest.fixture
def folder(tmp_path):
    with collector.Writer(tmp_path, "parquet") as writer:
        for key in ("a", "b"):
            writer.write(state_only(np.ones(100)), id=key)
    return tmp_path


def go_to(page, row):
    page.locator("#row").click()
    page.keyboard.type(f"{row}\n")
    expect(page.locator("#scrubber")).to_have_value(str(row))


def assert_stored(page, folder, ranges):
    text = "keep removed" if ranges is None else "keep=" + str(ranges).replace("'", '"')
    expect(page.locator("#tagged")).to_have_text(f"Episode 0: {text}")
    assert collector.Dataset(folder).records[0].metadata.get("keep") == ranges


def test_two_keys_mark_ranges_which_are_named_removed_and_undone(folder, show):
    page = show(folder, edit=True)
    for row, key in [(12, "i"), (40, "o"), (55, "i"), (90, "o")]:
        go_to(page, row)
        page.keyboard.press(key)
    assert_stored(page, folder, [[12, 41], [55, 91]])
    page.keyboard.type("n<b>pour\n")
    assert_stored(page, folder, [[12, 41], [55, 91, "<b>pour"]])
    expect(page.locator("#ranges > div")).to_have_text(["", "<b>pour"])
    expect(panel(page, "observ").locator(".left-out div")).to_have_count(3)
    clips = collector.Dataset(folder).clip("keep")
    assert [e["observ"][[0, -1]].tolist() for e in clips] == [[12, 40], [55, 90], [0, 100]]
    page.keyboard.press("Delete")
    assert_stored(page, folder, [[12, 41]])
    page.keyboard.type("uu")
    expect(page.locator("#ranges > div")).to_have_text(["", ""])
    assert collector.Dataset(folder).records[0].metadata["keep"] == [[12, 41], [55, 91]]
    page.keyboard.press("ArrowDown")
    expect(page.locator("#ranges > div")).to_have_count(0)


def test_an_edge_or_a_whole_range_is_dragged_up_to_its_neighbour(folder, show):
    collector.tag(folder, ["a"], keep=[[10, 31], [60, 81, "pour"]])
    page = show(folder, edit=True)
    expect(page.locator("#ranges > div")).to_have_count(2)

    def drag(start, stop):
        box = page.locator("#ranges").bounding_box()
        page.mouse.move(box["x"] + box["width"] * start / 100, box["y"] + 9)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * stop / 100, box["y"] + 9, steps=4)
        page.mouse.up()

    drag(10, 5)
    assert_stored(page, folder, [[5, 31], [60, 81, "pour"]])
    drag(70, 75)
    assert_stored(page, folder, [[5, 31], [65, 86, "pour"]])
    drag(30, 95)
    assert_stored(page, folder, [[5, 65], [65, 86, "pour"]])


def test_without_edit_ranges_are_only_shown(folder, show):
    collector.tag(folder, ["a"], keep=[[10, 31]])
    page = show(folder)
    expect(page.locator("#ranges > div")).to_have_attribute("data-rows", "10-31")
    go_to(page, 20)
    page.keyboard.type("io")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#title")).to_have_text("Episode 1")
    assert collector.Dataset(folder).records[0].metadata == {"keep": [[10, 31]]}


def test_a_clipped_view_shows_what_training_sees_and_tags_the_episode(folder, show):
    collector.tag(folder, ["a"], keep=[[10, 31], [60, 81]])
    page = show(collector.Dataset(folder).clip("keep"), edit=True)
    expect(page.locator("#last")).to_have_text("20")
    expect(panel(page, "observ").locator(".legend")).to_have_text("10")
    page.keyboard.press("i")
    expect(page.locator("#tagged")).to_contain_text("without --clip")
    page.keyboard.press("b")
    expect(page.locator("#progress")).to_have_text("2 of 3 judged")
    assert collector.Dataset(folder).records[0].metadata["bad"] is True
