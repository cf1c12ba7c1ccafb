import numpy as np
import pytest

import collector
from collector.dataset import pictures
from collector.dataset.dataset import view_of
from collector.schema.columns import column_of

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (3, 3, 20, 24, 3), np.uint8)  # Rows, planes, height, width, RGB.
GREY = COLOUR[..., 0]


def shown(tmp_path, rows, name="image"):
    with collector.Writer(tmp_path) as writer:
        writer.write({name: rows, "action": np.zeros(len(rows)), "reward": np.zeros(len(rows))})
    data = collector.Dataset(tmp_path)
    picture = pictures.picture_of(data.schema[name])
    frames = picture.frames(data[0][name], picture.levels(view_of(data).episode(0)))
    assert frames.shape == (len(rows), *picture.size, 3) and frames.dtype == np.uint8
    return frames


def beside(planes):
    return np.concatenate(list(planes.swapaxes(0, 1)), axis=2)


def as_rgb(grey):
    return grey[..., None].repeat(3, -1)


CASES = {
    "colour": (COLOUR[:, 0], COLOUR[:, 0]),
    "channels first": (COLOUR[:, 0].transpose(0, 3, 1, 2), COLOUR[:, 0]),
    "grey": (GREY[:, 0], as_rgb(GREY[:, 0])),
    "grey, channel last": (GREY[:, 0, :, :, None], as_rgb(GREY[:, 0])),
    "grey, channel first": (GREY[:, :1], as_rgb(GREY[:, 0])),
    "grey stack first": (GREY[:, :2], as_rgb(beside(GREY[:, :2]))),
    "grey stack last": (GREY[:, :2].transpose(0, 2, 3, 1), as_rgb(beside(GREY[:, :2]))),
    "colour stack": (COLOUR, beside(COLOUR)),
    "colour stack, channels first": (COLOUR.transpose(0, 1, 4, 2, 3), beside(COLOUR)),
    "joined in front": (COLOUR.transpose(0, 1, 4, 2, 3).reshape(3, 9, 20, 24), beside(COLOUR)),
    "joined behind": (COLOUR.transpose(0, 2, 3, 1, 4).reshape(3, 20, 24, 9), beside(COLOUR)),
    "zero to one": (COLOUR[:, 0] / 255, COLOUR[:, 0]),
    "centred": (COLOUR[:, 0] / 255 - 0.5, COLOUR[:, 0]),
    "minus one to one": (COLOUR[:, 0] / 127.5 - 1, COLOUR[:, 0]),
    "wide integers": (COLOUR[:, 0].astype(np.int64), COLOUR[:, 0]),
    "mask": (GREY[:, 0] > 99, as_rgb((GREY[:, 0] > 99) * 255)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_usual_layout_shows_its_true_pixels(tmp_path, case):
    rows, expected = CASES[case]
    np.testing.assert_array_equal(shown(tmp_path, rows), expected)


def test_four_planes_make_a_square(tmp_path):
    stack = RNG.integers(0, 256, (2, 4, 20, 24), np.uint8)
    np.testing.assert_array_equal(shown(tmp_path, stack)[:, 20:, :24, 0], stack[:, 2])


def test_depth_keeps_its_shades_beside_a_far_plane_and_marks_what_is_not_finite(tmp_path):
    depth = np.tile(np.linspace(1, 3, 32, dtype=np.float32), (2, 32, 1))
    depth[:, :16] = 1000
    depth[:, 0, :2] = np.nan, np.inf
    frame = shown(tmp_path, depth, "depth")[0]
    assert frame[0, :2].tolist() == [list(pictures.NOT_FINITE)] * 2
    green = frame[20, :, 1].astype(int)
    assert (np.diff(green) > 0).all() and green[-1] - green[0] > 150


@pytest.mark.parametrize("value", [np.nan, 7.0, 1e308, -1e308])
def test_constant_frames_show_without_a_warning(tmp_path, value):
    with np.errstate(all="raise"):
        frames = shown(tmp_path, np.full((2, 16, 16), value))
    assert len(np.unique(frames.reshape(-1, 3), axis=0)) == 1


def test_labels_are_told_apart(tmp_path):
    frame = shown(tmp_path, np.tile(np.arange(7, dtype=np.uint8), (2, 7, 1)))[0].astype(int)
    assert np.abs(np.diff(frame[0], axis=0)).sum(1).min() > 40


def test_huge_frames_are_thinned_out(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_SIDE", 10)
    np.testing.assert_array_equal(shown(tmp_path, COLOUR[:, 0]), COLOUR[:, 0, ::3, ::3])


@pytest.mark.parametrize(
    "name, shape, dtype",
    [
        ("state", (17,), "f4"),
        ("joints", (21, 3), "f4"),
        ("ram", (128,), "u1"),
        ("words", (32, 32), "U"),
        ("action", (32, 32), "f4"),
        ("empty", (0, 32, 32), "u1"),
    ],
)
def test_states_are_no_pictures(name, shape, dtype):
    assert pictures.picture_of(column_of(name, np.zeros((1, *shape), dtype))) is None
