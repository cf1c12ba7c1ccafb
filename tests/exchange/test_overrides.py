"""`alignment=` and `mapping=` on sources that are no tables, and formats whose rows differ."""

import json

import foreign_data as sources
import numpy as np
import pytest
from foreign_data import (
    ACT,
    BEFORE,
    FLAT,
    LAST,
    OBS,
    REW,
    TASK,
    endings,
    imported,
    libero,
    minari,
    rlds_episode,
    save_h5,
    save_npz,
)

import collector
from collector import ConversionError, UsageError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def aloha(path):
    for e in range(2):
        arrays = {"observations/qpos": OBS[e][:-1], "action": ACT[e], "reward": REW[e]}
        save_h5(path / f"episode_{e}.hdf5", arrays | {"base_action": -ACT[e]})
    return path


def zarr_store(path, action="action"):
    root = pytest.importorskip("zarr").open_group(path, mode="w")
    arrays = {"data/observ": BEFORE, f"data/{action}": FLAT["actions"]}
    for name, values in (arrays | {"meta/episode_ends": np.array([3, 5])}).items():
        root.create_array(name, data=values)
    return path


def padded_minari(path):
    return minari(path, padded=True)


def rlds(path):
    return [{"steps": {"observation": OBS[e][:-1], "action": ACT[e]}} for e in range(2)]


WITH_T_ROWS = [
    *(sources.d4rl, sources.d4rl_with_next, sources.ogbench, sources.d3rlpy_1, sources.d3rlpy_2),
    *(sources.stable_baselines, sources.robomimic, sources.isaac_lab, sources.lerobot_v2),
    *(sources.lerobot_v3, aloha, zarr_store, rlds),
]
WITH_FINAL = [minari, padded_minari, sources.imitation, sources.imitation_folder]
#: Of the first episode, whose source has the observations 0, 1, 2 beside the actions 1, 2, 3.
ROWS = {
    "into-no-reset": ([0, 0, 1, 2], [0, 1, 2, 3], [False, True, True, True]),
    "into": ([0, 1, 2], [0, 2, 3], [True] * 3),
    "mixed": ([0, 1, 2], [0, 1, 2], [True] * 3),
}


def rows_of(episode):
    seen = episode.get("observ", episode.get("qpos"))[:, 1]
    real = episode.get("has_observation", np.ones(len(seen), bool))
    return seen.tolist(), episode["action"].ravel().tolist(), real.tolist()


@pytest.mark.parametrize("build", WITH_T_ROWS + WITH_FINAL)
def test_an_alignment_overrides_the_importers_own(tmp_path, folder, build):
    source = build(folder)
    usual, usual_report = imported(source, tmp_path)
    for alignment, rows in ROWS.items():
        data, report = imported(source, tmp_path / alignment, alignment=alignment)
        assert report.sources[0].format == usual_report.sources[0].format
        assert report.sources[0].shift == collector.importers.SHIFTS[alignment]
        assert rows_of(data[0]) == rows
        assert data.records[0].id != usual.records[0].id
        assert endings(data) == endings(usual)
        assert data.records[0].metadata == usual.records[0].metadata
        loses_final = rows_of(usual[0])[2][-1]
        assert any("the final observations" in note for note in report.notes) == loses_final
        loses_action = alignment != "into-no-reset"
        assert any("Not carried: an action" in note for note in report.notes) == loses_action
    assert imported(source, tmp_path / "same", alignment="from")[0].records == usual.records


@pytest.mark.parametrize("build", [sources.stable_worldmodel, sources.dreamer_v3])
def test_a_format_of_mixed_rows_is_overridden(tmp_path, folder, build):
    data, _ = imported(build(folder), tmp_path, alignment="into")
    assert data[0]["action"][:3].tolist() == [0, 2, 3]
    assert data[0]["reward"].tolist() == [0, 10, 20, 30]


def test_workers_read_as_stated(tmp_path, folder):
    stated = {"alignment": "into-no-reset", "mapping": {"action": "base_action"}}
    data, _ = imported(aloha(folder), tmp_path, workers=2, **stated)
    assert rows_of(data[1]) == ([0, 0, 1], [0, -1, -2], [False, True, True])
    assert data.records == imported(folder, tmp_path / "here", **stated)[0].records


def test_lerobots_instructions_stay_beside_their_observations(tmp_path, folder):
    sources.lerobot(folder, "v2.0", {"task_index": [0, 1, 1, 0, 0]})
    tasks = [{"task_index": n, "task": text} for n, text in enumerate(("reach", "lift"))]
    (folder / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    data, _ = imported(folder, tmp_path, alignment="into-no-reset")
    assert data[0]["info/task"].tolist() == ["reach", "reach", "lift", "lift"]
    data, _ = imported(folder, tmp_path / "into", alignment="into")
    assert data[0]["info/task"].tolist() == ["reach", "lift", "lift"]


def test_a_mapping_stacks_lerobots_features_with_their_names(tmp_path, folder):
    extra = {"action.grip": FLAT["actions"] / 10, "next.success": sources.TERMINAL}
    features = {"action": ["arm"], "action.grip": ["grip"]}
    described = {k: {"dtype": "float64", "shape": [1], "names": v} for k, v in features.items()}
    sources.lerobot(folder, "v3.0", extra, described)
    mapping = {"action": "action,action.grip", "reward": "next.success"}
    data, _ = imported(folder, tmp_path, mapping=mapping | {"terminated": "next.done"})
    assert data[1]["action"].tolist() == [[0, 0], [1, 0.1], [2, 0.2]]
    assert data.card["names"] == {"action": ["arm", "grip"]}
    assert data[0]["reward"].tolist() == [0, 0, 0, 1]
    assert data[0]["info/reward"].tolist() == [0, 10, 20, 30]
    assert endings(data) == [(True, False)] * 2


def test_a_camera_is_selected_by_the_name_that_the_mapping_gives_it(tmp_path, folder):
    sources.lerobot(folder, "v3.0", {}, {"cam": {"dtype": "video", "shape": [3, 32, 32]}})
    sources.save_video(folder / "cam-000-000.mp4", [0, 50, 100, 150, 200])
    data, _ = imported(folder, tmp_path, mapping={"image": "cam"}, columns=["image"])
    np.testing.assert_allclose(data[1]["image"].mean((1, 2, 3)), [150, 200, 200], atol=8)


def test_a_replaced_action_is_kept_and_loses_its_space(tmp_path, folder):
    data, _ = imported(minari(folder), tmp_path, mapping={"action": "infos/noisy"})
    assert data[1]["action"].tolist() == [0, 1.5, 2.5]
    assert data[1]["info/action"].tolist() == [0, 1, 2] and "info/noisy" not in data.schema
    assert data.schema.action_space is None and data.schema.observation_space is not None


def test_an_observation_that_is_taken_as_the_action_stays_one(tmp_path, folder):
    source = zarr_store(folder, "target")
    with pytest.raises(ConversionError, match="--map action=COLUMN.*observ, target"):
        imported(source, tmp_path)
    data, _ = imported(source, tmp_path, mapping={"action": "data/target"})
    assert (data[1]["action"].tolist(), data[1]["target"].tolist()) == ([0, 1, 2], [1, 2, 2])


def test_a_mapped_observation_keeps_its_final_value(tmp_path, folder):
    data, _ = imported(sources.d4rl_with_next(folder), tmp_path, mapping={"x": "observations"})
    sources.check(data, final=True, ended=sources.UNKNOWN, key="x")
    assert "observ" not in data.schema


def test_a_mapping_gives_the_final_observation(tmp_path, folder):
    steps = {"obs/observ": [o[:-1] for o in OBS], "after": [o[1:] for o in OBS]}
    source = sources.demos(folder, {"env_args": "{}"}, **steps)
    data, _ = imported(source, tmp_path, mapping={"next/observ": "after"})
    sources.check(data, final=True, ended=sources.UNKNOWN, rewards=False)


def test_rlds_is_judged_by_the_actions_that_the_mapping_gives(tmp_path):
    steps = {"observation": OBS[0][:-1], "command": {"arm": ACT[0], "grip": -ACT[0]}}
    data, _ = imported([{"steps": steps}], tmp_path, mapping={"action": "command"})
    assert data[0]["action"].tolist() == [[0, 0], [1, -1], [2, -2], [3, -3]]


def test_dreamer_v3_takes_other_parts_beside_its_action_keys(tmp_path, folder):
    arrays = sources.stream()
    arrays["move"], arrays["bonus"] = arrays.pop("action"), 2 * arrays["reward"]
    sources.save_chunk(folder, 0, "a", "b", arrays, 0, 7)
    data, _ = imported(folder, tmp_path, mapping={"action": "move", "reward": "bonus"})
    assert (data[1]["action"].tolist(), data[1]["reward"].tolist()) == ([0, 1, 2], [0, 20, 40])


@pytest.mark.parametrize("first", [0, 5])
def test_dreamers_episodes_keep_their_format(tmp_path, folder, first):
    episode = {"image": OBS[0], "action": [first, 1, 2, 3], "reward": [0.0, 0, 0, 0]}
    episode |= {"discount": [1.0, 1, 1, 0], "bonus": [0.0, 1, 2, 3]}
    save_npz(folder / "20250101T000000-1-4.npz", episode)
    data, report = imported(folder, tmp_path, alignment="from", mapping={"reward": "bonus"})
    assert report.sources[0].format == "dreamer_v1"
    assert data[0]["action"].tolist() == [0, first, 1, 2, 3]
    assert data[0]["reward"].tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"action": "torque"}, "no column 'torque'.*columns are: action, actions, info/states"),
        ({"action": "actions"}, "several columns. Write one of action, obs/actions"),
        ({"action": ""}, "has no actions"),
        ({"episode": "observ"}, "isaac_lab format says itself where"),
        ({"terminated": "observ"}, "one number or flag a row"),
        ({"next/observ": "obs/actions"}, "needs an observation 'observ' of that shape"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(tmp_path, folder, mapping, message):
    with pytest.raises(collector.CollectorError, match=message):
        imported(sources.isaac_lab(folder), tmp_path, mapping=mapping)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arrays", "mapping"),
    [
        ({"episode": [0, 0, 0, 1, 1]}, None),
        ({"truncations": LAST}, None),
        ({"run": [7, 7, 7, 8, 8]}, {"episode": "run"}),
    ],
)
def test_a_table_that_has_d4rls_names_too_is_a_table(tmp_path, folder, arrays, mapping):
    source = save_npz(folder / "log.npz", {**FLAT, "terminals": LAST & False, **arrays})
    data, report = imported(source, tmp_path, alignment="from", mapping=mapping)
    assert report.sources[0].format == "table"
    assert [record.steps for record in data.records] == [3, 2]


def test_npz_files_whose_first_action_is_zero_by_chance_are_a_table(tmp_path, folder):
    for e in range(2):
        save_npz(
            folder / f"{e}.npz", {"obs": OBS[e], "action": [0, *ACT[e]], "reward": [0, *REW[e]]}
        )
    sources.check(
        imported(folder, tmp_path, alignment="into")[0], final=True, ended=sources.UNKNOWN
    )


def test_our_own_shards_are_never_read_in_another_way(tmp_path, folder):
    imported(sources.d4rl(folder), tmp_path)
    with pytest.raises(UsageError, match="--alignment.*does not apply"):
        collector.convert(tmp_path / "out", tmp_path / "again", alignment="from")


# LIBERO and robosuite


@pytest.mark.parametrize(
    "stated", [{}, {"alignment": "into-no-reset"}, {"source_format": "robomimic"}]
)
def test_liberos_observations_come_after_their_actions(tmp_path, folder, stated):
    data, report = imported(libero(folder), tmp_path, **stated)
    episode = {name: values.ravel().tolist() for name, values in data[0].items()}
    assert report.sources[0].format == "libero"
    assert (episode["action"], episode["ee_pos"]) == ([0, 1, 2, 3], [1, 1, 3, 6])
    assert episode["has_observation"] == [False, True, True, True]
    assert (episode["reward"], episode["info/robot_states"]) == ([0, 0, 0, 1], [0, 1, 3, 6])
    assert episode["info/states"] == [100, 101, 103, 0]
    assert data.schema.columns["info/states"].meaning.lacks_last
    assert data.records[0].metadata["task"] == TASK and data.card["image_convention"] == "opengl"


def test_liberos_raw_demonstrations_are_robosuites_with_an_instruction(tmp_path, folder):
    described = {"env": "Tabletop", "problem_info": json.dumps({"language_instruction": TASK})}
    data, report = imported(
        sources.demos(folder, described, states=[o[:-1] for o in OBS]), tmp_path
    )
    sources.check(data, final=False, ended=sources.UNKNOWN, key="states", rewards=False)
    assert (report.sources[0].format, data.records[0].metadata["task"]) == ("robosuite", TASK)


# The last step of RLDS


@pytest.mark.parametrize(
    ("action", "reward", "steps"), [(0, 0, 3), (np.nan, np.nan, 3), (4, 0, 4), (0, 1, 4), (4, 1, 4)]
)
def test_a_last_step_is_kept_unless_it_is_filler(tmp_path, action, reward, steps):
    data, report = imported([rlds_episode(action, reward)], tmp_path)
    assert data[0]["action"].tolist() == [0, 1, 2, 3, action][: steps + 1]
    assert data.records[0].total_reward == np.nan_to_num(reward) and data.records[0].terminated
    assert ("has_observation" in data.schema) == (steps == 4)
    assert any("last step is kept" in note for note in report.notes) == (steps == 4)
    data, report = imported([rlds_episode(action, reward)], tmp_path / "a", alignment="from-final")
    assert data.steps == 3 and any("Not carried: an action" in n for n in report.notes) == (
        steps == 4
    )


def test_rlds_without_an_action_is_refused_with_its_columns(tmp_path):
    steps = {"observation": OBS[0], "action_dict": {"arm": [1, 2, 3, 0]}}
    with pytest.raises(ConversionError, match="--map action=COLUMN.*info/action_dict/arm"):
        imported([{"steps": steps}], tmp_path)
