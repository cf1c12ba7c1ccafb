"""The page in real Chromium."""

import re
from datetime import datetime, timezone

import numpy as np
import pytest
from pages import cells, expect, frame, panel, state_only
from toys import Counter, make_episode

import collector


def test_frames_and_plots_follow_one_scrubber(tmp_path, show):
    episode = make_episode(rows=101, side=16)
    episode["wrist"] = make_episode(101, mark=1, side=8)["image"].transpose(0, 3, 1, 2)
    episode["grey"] = episode["image"][..., 0]
    with collector.Writer(tmp_path) as writer:
        writer.write(episode)
    page = show(tmp_path)

    def shows(row):
        np.testing.assert_array_equal(frame(page, "image", row, (16, 16)), episode["image"][row])
        np.testing.assert_array_equal(
            frame(page, "grey", row, (16, 16))[..., 2], episode["grey"][row]
        )
        wrist = frame(page, "wrist", row, (8, 8)).transpose(2, 0, 1)
        np.testing.assert_array_equal(wrist, episode["wrist"][row])
        expect(panel(page, "reward").locator(".legend")).to_have_text(f"{row / 2:g}")
        expect(panel(page, "observ").locator(".legend span")).to_have_text(["0", str(row)])
        expect(page.locator("#scrubber")).to_have_value(str(row))

    shows(0)
    page.locator("#scrubber").fill("70")
    shows(70)
    page.keyboard.press("Shift+ArrowLeft")
    shows(60)
    cursor = panel(page, "reward").locator("i").bounding_box()
    page.keyboard.press("End")
    shows(100)
    page.mouse.click(cursor["x"] + 1, cursor["y"] + 20)
    shows(60)
    expect(page).to_have_url(re.compile("/60$"))
    page.reload()
    shows(60)
    page.keyboard.press("Space")
    expect(panel(page, "image")).to_have_attribute("data-row", re.compile(r"^[1-4]\d$"))  # Looped.
    page.keyboard.press("Space")
    shows(int(page.locator("#row").input_value()))


def test_table_sorts_filters_and_chooses(tmp_path, show):
    with collector.Writer(tmp_path) as writer:
        for i, total in enumerate([5, np.nan, -np.inf, 40, 9]):
            tags = {"policy": "expert" if i >= 3 else "random"}
            writer.write(state_only([total] + [0] * i), seed=10 ** (20 - i), metadata=tags)
    page = show(tmp_path)
    expect(cells(page, 1)).to_have_text(["5", "NaN", "-∞", "40", "9"])
    expect(page.locator("#returns span")).to_have_text("mean 18 · 5 to 40 · 2 not finite")
    expect(page.locator("#pictures")).to_be_hidden()
    for heading, order in [("Return", "34021"), ("Return", "20431"), ("Seed", "43210")]:
        page.get_by_role("columnheader", name=heading).click()
        expect(cells(page, 0)).to_have_text(list(order))
    cells(page, 0).nth(2).click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#title")).to_have_text("Episode 1")
    expect(panel(page, "reward")).to_contain_text("NaN or ∞")
    for words, order in [("expert", "43"), ("return > 4 steps<5", "30"), ("policy=x", "")]:
        page.locator("#filter").fill(words)
        expect(cells(page, 0)).to_have_text(list(order))
    page.locator("#filter").fill("")
    expect(cells(page, 0)).to_have_text(list("43210"))
    box = page.locator("#lengths canvas").bounding_box()
    page.mouse.click(box["x"] + box["width"] - 15, box["y"] + 8)
    expect(page.locator("#title")).to_have_text("Episode 4")


def test_names_metadata_and_text_stay_text(tmp_path, show):
    markup = "<img src=x><b>bold"
    with collector.Writer(tmp_path / markup) as writer:
        for i in range(2):
            columns = {markup: np.array(["", markup]), f"{markup}2": np.zeros((2, 8, 8), np.uint8)}
            tags = {markup: f"{markup}{i}", "__proto__": {"n": i}}
            writer.write(state_only([1]) | columns, group=markup, metadata=tags)
    page = show(tmp_path / markup)
    page.locator("#forward").click()
    panel(page, markup).scroll_into_view_if_needed()
    expect(page.locator(".words")).to_have_text(markup)
    page.locator("#columns-button").click()
    for place in ["#name", "#head", "#rows", "#facts", "#pictures", "#columns"]:
        expect(page.locator(place)).to_contain_text(markup)
    expect(page.locator("#rows")).to_contain_text('{"n":1}')
    expect(page.locator("img")).to_have_count(1)  # The logo.


def test_it_follows_a_folder_from_empty_through_running_to_pruned(tmp_path, show):
    page = show(tmp_path)
    expect(page.locator("#message")).to_contain_text("No episodes yet")
    box = collector.envs.frames.image_box((8, 8, 3), np.dtype(np.uint8))
    counter = Counter(5, space=box, observe=lambda t: np.full(box.shape, 50 + t, np.uint8))
    with collector.CollectDataset(counter, tmp_path) as env:
        env.reset()
        env.step(1)
        env.flush(partial=True)
        expect(page.locator("#ending")).to_have_text("unfinished")
        page.keyboard.press("End")
        assert (frame(page, "observ", 1, (8, 8)) == 51).all()
        for _ in range(4):
            env.step(1)
        env.flush()
        expect(cells(page, 3)).to_have_text(["terminated"])
        assert (frame(page, "observ", 5, (8, 8)) == 55).all()
        expect(panel(page, "reward")).to_have_attribute("data-window", "0-6")
        page.locator("#follow").click()
        env.reset()
        env.step(1)
    expect(page.locator("#title")).to_have_text("Episode 1")
    page.locator("#follow").click()
    newest = collector.Dataset(tmp_path).records[1].id
    collector.prune(tmp_path, ids=[newest])
    expect(page.locator("#message")).to_have_text(f"Episode {newest} is no longer in the dataset.")
    expect(cells(page, 2)).to_have_text(["5"])
    cells(page, 0).click()
    assert (frame(page, "observ", 0, (8, 8)) == 50).all()


def test_a_very_long_episode_shows_its_one_spike_and_zooms_to_it(tmp_path, show):
    rewards = np.zeros(400_000)
    rewards[299_999] = 7
    with collector.Writer(tmp_path, "parquet") as writer:
        writer.write(state_only(rewards))
    page = show(tmp_path)
    reward = panel(page, "reward")
    expect(reward).to_have_attribute("data-window", "0-400001")
    # Where, along the axis, the upper half of the plot has the line's colour.
    places = reward.locator("canvas").evaluate("""c => {
        const { data } = c.getContext("2d").getImageData(0, c.height / 4, c.width, 1);
        const blue = [...Array(c.width).keys()].filter((x) => data[4 * x + 2] - data[4 * x] > 99);
        return blue.map((x) => (x - 52) / (c.width - 66));
    }""")
    assert places and np.allclose(places, 0.75, atol=0.005)
    page.locator("#row").fill("300000")
    page.keyboard.press("Enter")
    expect(reward.locator(".legend")).to_have_text("7")
    page.locator("#zoom-in").click(click_count=3)
    expect(reward).to_have_attribute("data-window", "275000-325001")


def test_wide_states_page_and_long_tables_scroll_to_their_end(tmp_path, show):
    with collector.Writer(tmp_path, "hdf5") as writer:
        for _ in range(2500):
            writer.write(state_only([1]) | {"observ": np.arange(60).reshape(2, 30)})
    page = show(tmp_path)
    observ = panel(page, "observ")
    observ.get_by_label("Earlier components").click()
    expect(observ.locator(".legend span")).to_have_text([str(n) for n in range(24, 30)])
    observ.get_by_role("button", name="Lines").click()
    expect(observ.get_by_role("button", name="Bands")).to_be_visible()
    page.locator("#table").evaluate("table => table.scrollTo(0, 1e9)")
    expect(cells(page, 0).last).to_have_text("2,499")
    expect(cells(page, 0).last).to_be_in_viewport()
    assert cells(page, 0).count() < 40


def test_it_recovers_from_a_lost_connection(tmp_path, show):
    episode = make_episode(rows=100, side=8)
    with collector.Writer(tmp_path) as writer:
        writer.write(episode)
    page = show(tmp_path)
    frame(page, "image", 0, (8, 8))
    page.route("**/api/*", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("Disconnected")
    page.keyboard.press("End")
    expect(panel(page, "image").locator(".error")).to_be_visible()
    page.unroute("**/api/*")
    expect(page.locator("p.error:visible")).to_have_count(0)
    np.testing.assert_array_equal(frame(page, "image", 99, (8, 8)), episode["image"][99])


def test_themes_and_damage_that_is_repaired(tmp_path, show):
    with collector.Writer(tmp_path) as writer:
        writer.write(make_episode())
    (shard,) = tmp_path.glob("*.npz")
    damaged = bytearray(intact := shard.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    shard.write_bytes(damaged)
    (tmp_path / "empty.npz").touch()
    with pytest.warns(collector.CollectorWarning):
        page = show(tmp_path)
    expect(page.locator("#problems")).to_contain_text("empty.npz")
    failure = panel(page, "image").locator(".error")
    expect(failure).to_contain_text(re.compile(f"{shard.name} is damaged.*verify --quarantine"))
    assert failure.evaluate(
        "p => p.scrollHeight <= p.clientHeight && p.scrollWidth <= p.clientWidth"
    )
    assert "on_error" not in page.locator("body").text_content()
    shard.write_bytes(intact)
    (tmp_path / "empty.npz").unlink()
    expect(failure).to_be_hidden()
    expect(page.locator("#problems")).to_be_hidden()
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.locator("#theme").click()
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    expect(page.locator("body")).to_have_css("opacity", "1")


def write_returns(path, returns):
    with collector.Writer(path, "parquet") as writer:
        return [writer.write(state_only([total] + [0] * 40)).id for total in returns]


def test_the_address_holds_the_view_and_a_missing_episode_is_named(tmp_path, show):
    ids = write_returns(tmp_path, [5, 70, 106, 61])
    page = show(tmp_path, "#gone/3")
    expect(page.locator("#message")).to_contain_text("Episode gone is not in the dataset")
    expect(page.locator("[aria-selected=true]")).to_have_count(0)
    page.locator("#filter").fill("Return>60")
    page.get_by_role("columnheader", name="Return").click()
    expect(cells(page, 0)).to_have_text(list("213"))
    cells(page, 0).last.click()
    page.locator("#clock").click()
    expect(page.locator("#id")).to_have_text(ids[3])
    for key in ["Shift+ArrowRight", "+", "]"]:
        page.keyboard.press(key)
    expect(page).to_have_url(re.compile(f"#{ids[3]}/10.*speed=2"))
    page.reload()
    expect(cells(page, 0)).to_have_text(list("213"))
    expect(page.locator("#title")).to_have_text("Episode 3")
    for field, value in {"#filter": "Return>60", "#row": "10", "#speed": "2"}.items():
        expect(page.locator(field)).to_have_value(value)
    expect(page.locator("#clock")).to_have_attribute("aria-pressed", "true")
    expect(panel(page, "reward")).to_have_attribute("data-window", "0-21")
    page.evaluate("location.hash = 'later/1?sort=nothing&rows=9-x&speed=7'")
    expect(page.locator("#message")).to_contain_text("Episode later is not in the dataset")
    with collector.Writer(tmp_path, "parquet") as writer:
        writer.write(state_only([1, 2]), id="later")
    expect(page.locator("#id")).to_have_text("later")
    expect(page.locator("#row")).to_have_value("1")


def test_texts_that_differ_late_are_found_and_told_apart(tmp_path, show):
    start = "Pick up the small block that lies to the left of the cup, and put it in the "
    with collector.Writer(tmp_path) as writer:
        for end in ["red bowl", "box"]:
            writer.write(state_only([1]), metadata={"tasks": [start + end]})
    page = show(tmp_path)
    expect(cells(page, 3)).to_have_text(["…red bowl", "…box"])
    expect(page.locator("#instruction")).to_have_text(start + "red bowl")
    page.locator("#filter").fill("box")
    expect(cells(page, 0)).to_have_text(["1"])
    page.locator("#filter").fill("retrun>0")
    expect(page.locator("#hint")).to_contain_text("Did you mean return?")
    expect(cells(page, 0)).to_have_text(["0", "1"])


def test_small_values_keep_their_digits_and_undated_episodes_get_no_date(tmp_path, show):
    observ = np.array([[5e-5, -1.25e-7, 0.0014, 0.5, 0], [1, 1, 1, 1, 1]])
    episode = state_only([5e-5]) | {"observ": observ, "close": np.array([1000.0001, 1000.0003])}
    with collector.Writer(tmp_path) as writer:
        writer.write(episode, created=datetime.fromtimestamp(7, timezone.utc))
    page = show(tmp_path)
    legend = panel(page, "observ").locator(".legend span")
    expect(legend).to_have_text(["5e-5", "-1.25e-7", "0.0014", "0.500", "0.000"])
    expect(cells(page, 1)).to_have_text(["5e-5"])
    assert not re.search("Recorded|1970|By time", page.locator("main").inner_text())
    labels = page.evaluate("""async () => {
        const { axes } = await import("./chart.js"), labels = [];
        const canvas = document.querySelector("[data-column=close] canvas");
        canvas.getContext("2d").fillText = (text) => labels.push(text);
        axes(canvas, [0, 1], [1000.00005, 1000.00035]);
        return labels;
    }""")
    assert labels[:4] == ["+0", "+1e-4", "+2e-4", "from 1000.0001"]


def test_keys_reach_the_table_and_the_charts(tmp_path, show):
    write_returns(tmp_path, [5, 9, 1, 7, 3])
    page = show(tmp_path)

    def press(key, episode):
        page.keyboard.press(key)
        expect(page.locator("#title")).to_have_text(f"Episode {episode}")

    expect(page.locator("#title")).to_have_text("Episode 0")
    page.get_by_role("columnheader", name="Return").click()
    for key, episode in [("ArrowDown", 1), ("ArrowDown", 3), ("End", 2), ("Home", 1)]:
        press(key, episode)
    expect(page.locator("#content")).to_have_attribute("aria-busy", "false")
    press("ArrowRight", 1)
    press("End", 1)
    expect(page.locator("#row")).to_have_value("41")
    press("p", 1)
    expect(page.locator("#returns canvas")).to_be_focused()
    for key, episode in [("ArrowRight", 2), ("End", 4), ("ArrowLeft", 3), ("p", 3), ("p", 3)]:
        press(key, episode)
    expect(panel(page, "reward").get_by_role("slider")).to_be_focused()
    expect(page.locator("#content")).to_have_attribute("aria-busy", "false")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(panel(page, "action").locator(":focus")).to_have_attribute("aria-valuenow", "1")


def test_a_narrow_window_clips_nothing(tmp_path, show):
    action = np.random.default_rng(0).normal(size=(3, 14)) * 1e-5
    with collector.Writer(tmp_path) as writer:
        writer.write(make_episode(rows=3) | {"action": action * [[0], [1], [1]]})
    page = show(tmp_path)
    page.locator("#forward").click()
    expect(panel(page, "action")).to_have_attribute("data-row", "1")
    for width in [1000, 700, 380]:
        page.set_viewport_size({"width": width, "height": 900})
        expect(page.locator("#totals div:visible")).to_have_count(4)
        clipped = """() => [...document.querySelectorAll("#totals *, .legend *, .bar > button")]
            .filter((node) => {
                const own = node.getBoundingClientRect();
                const card = (node.closest(".card") ?? document.body).getBoundingClientRect();
                return own.width && (own.left < card.left || own.right > card.right);
            }).map((node) => node.textContent)"""
        assert page.evaluate(clipped) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width
