"""What a person meets in an hour of tagging. Keys are pressed, since `fill` sends none."""

import re
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from pages import cells, expect, frame, panel, state_only

import collector


def write(folder, count=4, metadata=lambda number: {}, **columns):
    with collector.Writer(folder, "parquet") as writer:
        for number in range(count):
            rows = state_only([number] * 29) | columns
            writer.write(rows, id=f"e{number}", metadata=metadata(number))
    return folder


def opened(show, folder, **options):
    page = show(folder, edit=True, **options)
    expect(page.locator("#last")).to_have_text("29")
    return page


def stored(folder, **options):
    return [record.metadata for record in collector.Dataset(folder, **options).records]


def test_the_row_box_takes_typing_and_lets_tab_go(tmp_path, show):
    page = opened(show, write(tmp_path))
    page.locator("#row").click()
    page.keyboard.type("17")
    page.keyboard.press("Tab")
    expect(page.locator("#speed")).to_be_focused()
    expect(page.locator("#scrubber")).to_have_value("17")


def test_numbers_are_those_of_a_new_dataset_when_older_episodes_arrive_later(tmp_path, show):
    page = opened(show, write(tmp_path, 2))
    with collector.Writer(tmp_path) as writer:
        earlier = datetime.now(timezone.utc) - timedelta(days=1)
        writer.write(state_only([9] * 29), created=earlier)
    expect(cells(page, 1)).to_have_text(["261", "0", "29"])
    expect(page.locator("#title")).to_have_text("Episode 1")
    assert collector.Dataset(tmp_path).records[1].id == page.locator("#id").text_content()


def test_a_stalled_server_is_shown_and_leaving_with_waiting_tags_asks(tmp_path, show):
    page, held, asked = opened(show, write(tmp_path)), [], []
    page.route(re.compile("/api/(tag|episodes)"), lambda route: held.append(route))
    page.locator("#bad").click()
    expect(page.locator("#status")).to_have_text("No answer")
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.dismiss()))
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    page.unroute_all(behavior="ignoreErrors")
    assert asked == ["beforeunload"]


def test_typed_tags_are_confirmed_as_they_are_stored(tmp_path, show):
    page = opened(show, write(tmp_path, 1))
    for typed, confirmed in [("ver=1.10", 'ver="1.10"'), ("lr=1e-3", "lr=0.001"), ("bad=yes", "")]:
        page.keyboard.type(f"t{typed}\n")
        expect(page.locator("#tagged")).to_contain_text(confirmed or 'bad="yes"')
    expect(page.locator("#verdict")).to_have_text("bad")
    assert stored(tmp_path) == [{"ver": "1.10", "lr": 0.001, "bad": "yes"}]
    page.keyboard.type("tabc")
    page.keyboard.press("Escape")
    expect(page.locator("#typed")).to_have_value("")
    page.locator("#presets button").first.click(button="right")
    expect(page.locator("#presets button")).to_have_text(["2lr=1e-3", "3bad=yes"])
    page.keyboard.type("tnew\n")
    expect(page.locator("#presets button").first).to_have_text("1new")


def test_undo_belongs_to_the_sidecar_that_was_tagged(tmp_path, show, serve):
    page = opened(show, write(tmp_path / "data"), sidecar=tmp_path / "one")
    page.keyboard.press("b")
    expect(page.locator("#undo")).to_be_enabled()
    other = serve(tmp_path / "data", edit=True, sidecar=tmp_path / "other")

    def from_other(route):  # As after a new start on the same port.
        found = other.api.routes["/api/episodes"]({})
        route.fulfill(body=found.body, content_type=found.type)

    page.route("**/api/episodes*", from_other)
    expect(page.locator("#undo")).to_be_disabled()
    page.unroute_all(behavior="ignoreErrors")


def test_after_sorting_the_keys_reach_every_episode_whatever_its_metadata(tmp_path, show):
    page = opened(show, write(tmp_path, metadata=lambda _: {f"key{n}": n for n in range(9)}))
    page.get_by_role("columnheader", name="Return").click()
    for done in range(1, 5):
        page.keyboard.press("g")
        expect(page.locator("#progress")).to_have_text(f"{done} of 4 judged")
        expect(page.locator("#tagged")).not_to_contain_text("That was the last")
    page.keyboard.press("g")  # It has come round to the one that it began with.
    expect(page.locator("#tagged")).to_contain_text("That was the last")


def test_a_task_tag_replaces_the_headline(tmp_path, show):
    page = opened(show, write(tmp_path, **{"info/task": np.array(["reach"] * 30)}))
    expect(page.locator("#instruction")).to_have_text("reach")
    page.keyboard.type("ttask=push the cube\n")
    expect(page.locator("#instruction")).to_have_text("push the cube")


@pytest.mark.parametrize("key", ["Space", "g"])
def test_a_narrow_window_shows_the_picture_when_playing_or_tagging(tmp_path, show, key):
    page = opened(show, write(tmp_path, 40, image=np.zeros((30, 32, 32, 3), np.uint8)))
    page.set_viewport_size({"width": 700, "height": 600})
    picture = panel(page, "image").locator("canvas")
    expect(picture).not_to_be_in_viewport(ratio=1)
    page.keyboard.press(key)
    expect(picture).to_be_in_viewport(ratio=0.99)


def test_a_click_in_a_chart_gives_the_keys_back_and_playing_moves_the_address(tmp_path, show):
    page = opened(show, write(tmp_path))
    page.keyboard.press("/")
    page.locator("#lengths canvas").click()
    page.keyboard.type("[[[ ")
    expect(page).to_have_url(re.compile(r"#e\d/\d+\?"))
    expect(page.locator("#play")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#filter")).to_have_value("")


def test_a_small_number_keeps_its_exponent(tmp_path, show):
    page = opened(show, write(tmp_path, 2, lambda number: {"lr": 1.2345678e-7 * (1 + number)}))
    cell = page.get_by_role("gridcell", name="1.2346e-7")
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")


@pytest.mark.parametrize(("dtype", "saturated"), [("uint16", 65535), ("float32", 3e38)])
def test_a_few_saturated_pixels_leave_a_depth_picture_its_shades(tmp_path, show, dtype, saturated):
    depth = np.broadcast_to(np.arange(64) * 20, (30, 64, 64)).astype(dtype)
    depth[:, :3, :3] = saturated
    page = opened(show, write(tmp_path, 1, depth=depth))
    assert len(np.unique(frame(page, "depth", 0, (64, 64))[10], axis=0)) > 50


def test_a_shard_that_is_cut_after_opening_gets_a_banner_until_it_is_restored(tmp_path, show):
    page = opened(show, write(tmp_path))
    (shard,) = tmp_path.glob("*.parquet")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    expect(page.locator("#problems")).to_contain_text(f"{shard.name} has 100 bytes")
    shard.write_bytes(whole)
    expect(page.locator("#problems")).to_be_hidden()
