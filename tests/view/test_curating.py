"""Going through demonstrations in real Chromium."""

import re

import numpy as np
import pytest
from pages import cells, expect, frame, panel, state_only

import collector

SHAPE = (136, 160)
TOP, WRIST = "observation.images.top", "observation.images.wrist"
MARKUP = "<img src=x><b>bold"
#: The row that each camera shows, read from its pixels at every drawing of the page.
WATCH = """() => {
    window.seen = [];
    const look = () => {
        const shade = (c) => Math.round(c.getContext("2d").getImageData(30, 30, 1, 1).data[1] / 6);
        seen.push([...document.querySelectorAll(".view canvas")].map(shade));
        requestAnimationFrame(look);
    };
    look();
}"""


def demonstration(rows=40):
    """Row t is grey 6t, with noise in a corner that no JPEG would keep."""
    frames = np.broadcast_to(
        6 * np.arange(rows, dtype="u1")[:, None, None, None], (rows, *SHAPE, 3)
    )
    frames = frames.copy()
    frames[:, -8:, -8:] = np.random.default_rng(0).integers(0, 256, (rows, 8, 8, 3))
    return state_only([0] * (rows - 1)) | {
        "observ": np.arange(rows)[:, None] + np.arange(14.0),
        TOP: frames,
        WRIST: frames,
        "info/task": np.array(["reach"] * 20 + [MARKUP] * (rows - 21) + [""]),
    }


@pytest.fixture
def robot(tmp_path):
    with collector.Writer(tmp_path, "parquet", codecs={WRIST: "h264"}) as writer:
        writer.write(demonstration(), metadata={"tasks": ["tidy up"]})
    collector.describe(
        tmp_path, fps=20, names={"observ": [f"joint{n}" for n in range(13)] + [MARKUP]}
    )
    return tmp_path


def test_cameras_play_in_step_and_rest_on_exact_pixels(robot, show):
    page = show(robot)
    expect(page.locator("#speed option:checked")).to_have_text("1× · 20 fps")
    expect(panel(page, WRIST)).to_have_attribute("data-row", "0")
    page.evaluate(WATCH)
    page.keyboard.press("Space")
    expect(panel(page, TOP)).to_have_attribute("data-row", re.compile(r"^[23]\d$"))
    with page.expect_response(re.compile("preview.*step=2")):
        page.keyboard.type("]]")
    page.locator("#scrubber").fill("25")
    expect(panel(page, TOP)).to_have_attribute("data-row", "25")
    expect(panel(page, TOP)).to_have_attribute("data-exact", "true")
    np.testing.assert_array_equal(frame(page, TOP, 25, SHAPE), demonstration()[TOP][25])
    expect(page.locator("#time")).to_have_text("1.25 s")
    seen = np.array(page.evaluate("seen"))
    assert (seen[:, 0] == seen[:, 1]).all() and len(np.unique(seen)) > 3


def test_a_slow_camera_holds_the_others_back_and_the_page_says_so(robot, show):
    page = show(robot)
    expect(panel(page, WRIST)).to_have_attribute("data-exact", "true")
    held = []
    page.route(re.compile("preview.*wrist"), lambda route: held.append(route))
    page.keyboard.press("End")
    expect(page.locator("#loading")).to_be_visible()
    expect(panel(page, TOP).locator("canvas")).to_have_css("opacity", "0.35")
    expect(panel(page, TOP)).to_have_attribute("data-row", "0")
    held.pop().continue_()
    expect(panel(page, TOP)).to_have_attribute("data-row", "39")
    expect(page.locator("#loading")).to_be_hidden()


def test_instructions_names_layers_and_zoom(robot, show):
    collector.add_layer(
        robot, "progress", lambda rows: {"done": rows["observ"][:, 0]}, reads=["observ"]
    )
    page = show(robot, layers=["progress"])
    for row, text in [(0, "reach"), (39, "tidy up"), (20, MARKUP)]:
        page.locator("#scrubber").fill(str(row))
        expect(page.locator("#instruction")).to_have_text(text)
    expect(panel(page, "done")).to_contain_text(re.compile("layer progress.*20"))
    joints = panel(page, "observ").locator(".legend button")
    expect(joints.first).to_have_text("joint020")
    expect(joints.last).to_have_text(f"{MARKUP}33")
    expect(page.locator("img")).to_have_count(1)  # The logo.

    view = panel(page, WRIST).locator(".view")
    widths = [view.bounding_box()["width"]]
    for key in "fcc":
        page.keyboard.press(key)
    expect(panel(page, TOP)).to_be_hidden()
    expect(page.locator("#list")).to_be_hidden()
    box = view.bounding_box()
    assert 380 < widths[0] < box["width"]
    page.mouse.move(box["x"] + box["width"] - 10, box["y"] + 10)
    page.mouse.wheel(0, -600)
    expect(view).to_have_attribute("data-zoom", "4×")
    canvas = view.locator("canvas").bounding_box()
    assert canvas["x"] + canvas["width"] == pytest.approx(box["x"] + box["width"] + 30, abs=8)
    page.keyboard.press("z")
    expect(view).to_have_attribute("data-zoom", "")


def test_keys_tag_go_on_and_undo(tmp_path, show):
    with collector.Writer(tmp_path, "parquet") as writer:
        for number in range(4):
            writer.write(state_only([1]), metadata={"note": "recorded"} if number == 3 else {})

    def stored():
        return [record.metadata for record in collector.Dataset(tmp_path).records]

    page = show(tmp_path, "#?filter=bad%3Dnone", edit=True)
    expect(page.locator("#title")).to_have_text("Episode 0")
    page.keyboard.type("gbg")  # Faster than the answers come.
    expect(page.locator("#progress")).to_have_text("3 of 4 judged")
    expect(cells(page, 0)).to_have_text(["3"])
    page.keyboard.type(f"tnote={MARKUP}\n")
    expect(page.locator("#facts")).to_contain_text(MARKUP)
    expect(page.locator("#presets")).to_have_text(f"1note={MARKUP}")
    expect(page.locator("img")).to_have_count(1)
    assert stored() == [{"bad": False}, {"bad": True}, {"bad": False}, {"note": MARKUP}]
    page.reload()
    expect(page.locator("#undo")).to_be_enabled()
    page.keyboard.type("uuu")
    expect(page.locator("#progress")).to_have_text("1 of 4 judged")
    expect(page.locator("#title")).to_have_text("Episode 1")
    page.keyboard.type("1b")
    expect(page.locator("#progress")).to_have_text("2 of 4 judged")
    assert stored() == [{"bad": False}, {"note": MARKUP, "bad": True}, {}, {"note": "recorded"}]

    page.route("**/api/tag", lambda route: route.abort())
    page.keyboard.type("g")
    expect(page.locator("#unsaved")).to_contain_text("Episode 2 was not saved")
    page.get_by_role("button", name="Go back to it").click()
    expect(page.locator("#title")).to_have_text("Episode 2")


def test_a_value_typed_as_in_python_is_no_text(tmp_path, show):
    with collector.Writer(tmp_path) as writer:
        writer.write(state_only([1]))
    page = show(tmp_path, edit=True)
    expect(page.locator("#title")).to_have_text("Episode 0")
    page.keyboard.type("tbad=True\n")
    expect(page.locator("#verdict")).to_have_text("bad")
    assert collector.Dataset(tmp_path).records[0].metadata["bad"] is True


def test_without_edit_the_keys_change_nothing(tmp_path, show):
    with collector.Writer(tmp_path) as writer:
        for _ in range(3):
            writer.write(state_only([1]))
    page = show(tmp_path)
    expect(page.locator("#title")).to_have_text("Episode 0")
    expect(page.locator("#tagging")).to_be_hidden()
    page.keyboard.press("b")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#title")).to_have_text("Episode 1")
    collector.tag(tmp_path, [collector.Dataset(tmp_path).records[1].id], bad=True)
    expect(page.locator("#verdict")).to_have_text("bad")
    assert [r.metadata for r in collector.Dataset(tmp_path).records] == [{}, {"bad": True}, {}]
