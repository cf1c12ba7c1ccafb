"""The resampler gives what a plain loop over rows gives, however the stamps are fed to it."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector import SchemaError, UsageError
from collector.formats.containers.lazy import whole
from collector.sources.sensors import resampler as resampler_module
from collector.sources.sensors.columns import Values, columns_of
from collector.sources.sensors.resampler import Gap, Resampler, joined
from collector.sources.sensors.sensor import Sensor
from collector.sources.sensors.settings import RULES, Settings

MS, ROW, WIDTH = 10**6, 100, 64
#: A value is its number plus one, so that zero is never a real one.
VALUES = Values((), np.dtype(float), lambda numbers: numbers + 1.0)


def make(names, fps=10, rules=None, max_age=None, max_lengths=None):
    chosen = Settings.checked(fps, rules, max_age, max_lengths)
    sensors = {name: Sensor(name, chosen) for name in names}
    return Resampler(chosen, list(sensors.values())), sensors


def episodes_of(runs):
    grouped = []
    for run in runs:
        assert run.begins == (not grouped or grouped[-1][-1].end is not None)
        grouped += [[]] * run.begins
        grouped[-1].append(run)
    assert not grouped or grouped[-1][-1].end
    episodes = []
    for rows in map(joined, grouped):
        columns = {"time": rows.times / MS}
        for sensor in rows.picks:
            columns |= {n: whole(c) for n, c in columns_of(sensor, rows, VALUES).items()}
        episodes.append(columns)
    return episodes


def resample(stamps, **options):
    resampler, sensors = make(stamps, **options)
    for name, times in stamps.items():
        sensors[name].add(np.rint(np.array(times) * MS).astype(np.int64))
    return episodes_of(resampler.finish()), resampler, sensors


def plain_value(name, rule, times, time, max_age):
    """One sensor's columns in one row, and whether it has a value."""
    ordered = sorted((stamp, number + 1.0) for number, stamp in enumerate(times))
    strict = name == "action" and rule in ("latest", "all")
    past = [(t, v) for t, v in ordered if (t < time if strict else t <= time)]
    future = [(t, v) for t, v in ordered if t > time]
    after = max((t, v) for t, v in future if t == future[0][0]) if future else None
    age, value = (time - past[-1][0], past[-1][1]) if past else (math.inf, 0.0)
    fresh = bool(past) and age <= max_age
    if rule == "all":
        since = [(t, v) for t, v in past if (t >= time - ROW if strict else t > time - ROW)]
        padding = [0.0] * (WIDTH - len(since))
        items, length = ("action/items", "action/length") if strict else (name, f"{name}_length")
        ages = [(time - t) / 1000 for t, _ in since] + padding
        row = {items: [v for _, v in since] + padding, length: len(since), f"info/age/{name}": ages}
        return row, fresh
    if rule == "nearest" and after and after[0] - time < age:
        age, value = time - after[0], after[1]
        fresh = -age <= max_age
    if rule == "linear" and fresh and age:
        fresh = bool(after) and after[0] - past[-1][0] <= max_age
        value += (after[1] - value) * age / (after[0] - past[-1][0]) if fresh else 0
    return {name: value * fresh, f"info/age/{name}": age / 1000 if fresh else math.inf}, fresh


def plain_loop(stamps, rules, max_ages):
    observed = [name for name in stamps if name in ("a", "b")]
    end = max(max(stamps[name]) for name in observed)
    linear = [n for n in stamps if rules[n] == "linear" and n != "info/c"]
    end = min([end, *(max(stamps[n]) for n in linear if end - max(stamps[n]) <= max_ages[n])])
    episodes = [[]]
    for time in range(max(min(stamps[name]) for name in observed), end + 1, ROW):
        row, fresh = {"time": time}, {"action": True}
        for name, times in stamps.items():
            columns, fresh[name] = plain_value(name, rules[name], times, time, max_ages[name])
            row |= columns
        if not all(fresh[name] for name in (*observed, "action")):
            episodes.append([])
        if all(fresh[name] for name in observed):
            if not episodes[-1]:
                row |= {name: np.zeros_like(row[name]) for name in row if "action" in name}
            episodes[-1].append(row)
    return [{n: [row[n] for row in rows] for n in rows[0]} for rows in episodes if len(rows) > 1]


@st.composite
def stream(draw):
    """Starts late or not, and then has jitter, bursts, repeats, late stamps and pauses."""
    steps = st.sampled_from([0, 0, 1, 20, 50, 50, 99, 100, 100, 101, -30, -1, 400, 3000])
    start = draw(st.sampled_from([0, 0, 7, 100, 450]))
    return np.cumsum([start, *draw(st.lists(steps, min_size=0, max_size=40))]).tolist()


@st.composite
def recordings(draw):
    names = ["a", *draw(st.lists(st.sampled_from(["b", "action", "info/c"]), unique=True))]
    return (
        {name: draw(stream()) for name in names},
        {name: draw(st.sampled_from(RULES)) for name in names},
        {name: draw(st.sampled_from([50, 100, 250, 1000, math.inf])) for name in names},
    )


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(recordings(), st.sampled_from([None, 37, 250, 1700]), st.sampled_from([1, 3, 2048]))
def test_it_equals_a_plain_loop_at_once_and_as_values_come(recording, tick, block_rows):
    stamps, rules, max_ages = recording
    resampler, sensors = make(
        stamps,
        rules=rules,
        max_age={name: age / 1000 for name, age in max_ages.items()},
        max_lengths={name: WIDTH for name in stamps if rules[name] == "all"},
    )
    runs, needed = [], dict.fromkeys(sensors.values(), 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resampler_module, "_BLOCK_ROWS", block_rows)
        for until in [*(range(0, 6000, tick) if tick else ()), math.inf]:
            for name, times in stamps.items():
                due = max((n + 1 for n, time in enumerate(times) if time <= until), default=0)
                sensors[name].add(np.array(times[sensors[name].count : due], np.int64) * MS)
            new = list(resampler.finish() if until == math.inf else resampler.advance(until * MS))
            for sensor in needed:
                for run in new:
                    numbers = run.picks[sensor].numbers
                    assert (numbers[numbers >= 0] >= needed[sensor]).all()
                needed[sensor] = resampler.first_needed(sensor)
            runs += new
    found, expected = episodes_of(runs), plain_loop(stamps, rules, max_ages)
    assert len(found) == len(expected)
    for ours, plain in zip(found, expected, strict=True):
        assert ours.keys() == plain.keys()
        for name in plain:
            np.testing.assert_allclose(ours[name], plain[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("rounding", [math.floor, math.ceil, round])
def test_stamps_on_the_rows_of_an_uneven_period_belong_to_those_rows(rounding):
    stamps = np.array([1_700_000_000 * 10**9 + rounding(n * 1e9 / 30) for n in range(5000)])
    resampler, sensors = make(["top", "action"], fps=30)
    for sensor in sensors.values():
        sensor.add(stamps)
    (episode,) = episodes_of(resampler.finish())
    assert episode["top"].tolist() == list(range(1, 5001))
    assert episode["action"].tolist() == list(range(5000))


def test_by_default_a_few_periods_are_a_gap_and_the_report_counts_drops():
    camera = [n * 50 for n in range(200) if n not in (20, 21, *range(100, 120))]
    episodes, resampler, sensors = resample({"top": camera, "joints": np.arange(3, 10_000, 5)})
    assert [(e["time"][0], e["time"][-1]) for e in episodes] == [(3, 5103), (6003, 9903)]
    assert resampler.gaps == [Gap("top", 5.2, 6.0)]
    top, joints = sensors["top"].report(), sensors["joints"].report()
    assert (top.values, top.drops, joints.drops, joints.skew) == (178, 22, 0, 0)
    assert joints.rate == pytest.approx(200) and 0.003 < top.skew < 0.01


def test_jitter_and_bursts_are_neither_gaps_nor_drops():
    jittered = np.arange(0, 20_000, 33.3) + np.random.default_rng(0).uniform(0, 8, 601)
    bursts = np.arange(0, 20_000, 2) // 16 * 16
    episodes, resampler, sensors = resample({"top": jittered, "force": bursts})
    assert len(episodes) == 1 and not resampler.gaps
    assert [sensor.report().drops for sensor in sensors.values()] == [0, 0]


def test_a_gap_of_years_takes_no_time():
    times = [0, 100, 200, 10**12, 10**12 + 100]
    episodes, resampler, _ = resample({"a": times}, max_age=0.15)
    assert [e["a"].tolist() for e in episodes] == [[1, 2, 3, 3], [4, 5]]
    assert resampler.gaps == [Gap("a", 0.4, 1e9)]


def test_values_that_do_not_fit_in_their_row_go_into_the_next_with_their_ages():
    options = {"rules": {"a": "all"}, "max_lengths": {"a": 2}, "max_age": 1}
    (episode,), _, sensors = resample({"a": [0, 10, 20, 30, 250, 300]}, **options)
    assert episode["a"].tolist() == [[1, 0], [2, 3], [4, 0], [5, 6]]
    assert episode["info/age/a"][2, 0] == pytest.approx(0.17)
    assert sensors["a"].report().moved == 1
    with pytest.raises(SchemaError, match="a sends more than the 2 values.*max_lengths"):
        resample({"a": range(0, 5000, 10)}, **options)


def test_a_value_that_comes_after_its_row_is_counted_and_not_lost():
    resampler, sensors = make(["a"], rules={"a": "all"}, max_age=1)
    sensors["a"].add(np.array([0, 100, 200]) * MS)
    runs = list(resampler.advance(200 * MS))
    sensors["a"].add(np.array([150, 300]) * MS)
    (episode,) = episodes_of([*runs, *resampler.finish()])
    assert episode["a"][3, :2].tolist() == [4, 5] and sensors["a"].report().late == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 0}, "fps must be"),
        ({"fps": math.nan}, "fps must be"),
        ({"fps": "30"}, "fps must be"),
        ({"rules": "linear"}, "rules must name each column"),
        ({"rules": {"a": "cubic"}}, r"rules\['a'\] must be one of 'latest'"),
        ({"rules": {"reward": "all"}}, r"rules\['reward'\]"),
        ({"max_age": -1}, "max_age must be"),
        ({"max_lengths": {"a": 3}}, "whose rule is not 'all'"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        make(["a"], **options)
