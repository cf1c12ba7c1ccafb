"""Loops that run without a recorder run with one."""

import copy
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import batch_space
from recorders import KINDS, Player
from toys import Counter, play

import collector
from collector import CollectDataset, CollectorWarning, CollectVectorDataset, Dataset, SchemaError
from collector.write.draft import Draft


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_copy_records_nothing(tmp_path, kind):
    called = []
    player = Player(kind, tmp_path, on_episode=called.append, flush_seconds=0)
    player.play(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        imagined = copy.deepcopy(copy.deepcopy(player))
        imagined.play(8, annotate=True)
        imagined.env.annotate_action(log_prob=imagined.one)
        imagined.env.tag(real=False)
        imagined.env.flush(partial=True)
        imagined.env.close()
    assert imagined.ended >= 2 * player.width and type(imagined.env) is type(player.env)
    player.play(2)
    player.env.close()
    assert [e["observ"].tolist() for e in Dataset(player.folders())] == [
        [0, 1, 2, 3]
    ] * player.width
    assert len(called) == player.width


def record(path, how, make, steps, format=None, **options):
    """Record one environment alone, or as a vector environment of one."""
    if how == "single":
        with CollectDataset(make(), path, format, **options) as env:
            for _ in range(steps // 3):
                play(env)
    else:
        inner = SyncVectorEnv([make], autoreset_mode=how)
        with CollectVectorDataset(inner, path, format, keep_partial=False, **options) as envs:
            envs.reset()
            for _ in range(steps + steps // 3 * (how == "NextStep")):
                envs.step([1])
    return Dataset(path)


@pytest.fixture(params=["single", "NextStep", "SameStep"])
def how(request):
    return request.param


def test_infos_widen_without_loss(tmp_path, how, format):
    costs = iter([False, True, False, True, 1, 300, 2, 3, 4, 0.1, np.float32(0.5), 7, 0])
    make = lambda: Counter(inform=lambda t: {"cost": next(costs)})  # noqa: E731
    data = record(tmp_path, how, make, 9, format, info_keys=["cost"], flush_seconds=0)
    found = [episode["info/cost"].tolist() for episode in data]
    assert found == [[0, 1, 0, 1], [1, 300, 2, 3], [4, 0.1, 0.5, 7]]


def test_annotations_widen_even_after_their_episode_was_queued(tmp_path):
    with CollectDataset(Counter(), tmp_path) as env:
        env.reset()
        for value in (1, None, 0.25):
            env.annotate_action(log_prob=value)
            env.annotate(value=3)
            env.step(1)
        env.annotate(value=0.5)
        with pytest.raises(SchemaError, match="'value'"):
            env.annotate(value=2**53 + 1)
    (episode,) = Dataset(tmp_path)
    assert episode["value"].tolist() == [3, 3, 3, 0.5]
    assert episode["log_prob"].tolist() == [0, 1, 0, 0.25]


def test_none_is_absent_and_uneven_infos_are_left_out(tmp_path, how):
    def inform(t):
        return {"why": "crash" if t == 3 else None, "contacts": list(range(5, 5 + t))}

    with pytest.warns(CollectorWarning, match="Leaving out.*'info/contacts'") as warned:
        data = record(
            tmp_path, how, lambda: Counter(inform=inform), 6, info_keys=["why", "contacts"]
        )
    assert len(warned) == 1
    assert [episode["info/why"].tolist() for episode in data] == [["", "", "", "crash"]] * 2
    assert data[1]["info/contacts"].tolist() == [[0], [5], [0], [0]]


def test_one_long_text_costs_its_own_size(tmp_path, how):
    texts = iter(["a"] * 150 + ["x" * 200_000] + ["b"] * 200)
    make = lambda: Counter(300, inform=lambda t: {"say": next(texts, "")})  # noqa: E731
    sizes, add = [], Draft.add

    def measuring(draft, *groups):
        sizes.extend(chunk.nbytes for group in groups for chunk in group)
        add(draft, *groups)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft, "add", measuring)
        data = record(
            tmp_path, how, make, 3 if how == "single" else 300, "parquet", info_keys=["say"]
        )
    assert data[0]["info/say"].tolist() == ["a"] * 150 + ["x" * 200_000] + ["b"] * 150
    assert sum(sizes) < 300_000


def test_axes_of_one_are_reshaped(tmp_path):
    inner = Counter(space=spaces.Box(0, 9, (1,)), observe=lambda t: np.float32(t))
    inner.action_space = spaces.Box(0, 9, (1,))
    with CollectDataset(inner, tmp_path / "one") as env:
        env.reset()
        for action in (1.0, np.float32([[2]]), [3]):
            env.step(action)
    (episode,) = Dataset(tmp_path / "one")
    assert episode["action"].tolist() == episode["observ"].tolist() == [[0], [1], [2], [3]]
    with CollectVectorDataset(SyncVectorEnv([Counter] * 2), tmp_path / "two") as envs:
        envs.reset()
        envs.annotate(value=np.array([[5, 6]]))
        envs.step(np.array([[1], [2]]))
    found = [(e["action"].tolist(), e["value"].tolist()) for e in Dataset(tmp_path / "two")]
    assert found == [([0, 1], [5, 0]), ([0, 2], [6, 0])]
    collector.collect(Counter, tmp_path / "policy", episodes=1, policy=lambda _: np.array([[7]]))
    assert Dataset(tmp_path / "policy")[0]["action"].tolist() == [0, 7, 7, 7]


def test_an_episode_that_cannot_be_encoded_blocks_no_other(tmp_path, format, monkeypatch):
    add = Draft.add

    def failing(draft, *groups):
        if any(part.seed == 2 for group in groups for chunk in group for part in chunk.parts):
            raise MemoryError("no room")
        add(draft, *groups)

    monkeypatch.setattr(Draft, "add", failing)
    envs = CollectVectorDataset(SyncVectorEnv([Counter] * 5), tmp_path, format, flush_seconds=60)
    envs.reset(seed=0)
    for _ in range(3):
        envs.step([1] * 5)
    for _ in range(2):
        with pytest.raises(collector.StorageError, match="no room.*flush"):
            envs.flush()
        assert [record.seed for record in Dataset(tmp_path).records] == [0, 1, 3, 4]
    monkeypatch.undo()
    envs.close()
    assert [record.seed for record in Dataset(tmp_path).records] == [0, 1, 2, 3, 4]


class Simulator(gymnasium.Env):
    """In Isaac Lab's style. Member i ends after 2 + i steps, and one tensor is reused."""

    def __init__(self, num_envs, final_key):
        self.torch, self.num_envs, self.final_key = (
            pytest.importorskip("torch"),
            num_envs,
            final_key,
        )
        self.single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)))
        self.single_action_space = spaces.Box(0, 9, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.t = self.torch.zeros(self.num_envs, 1)
        return {"policy": self.t}, {}

    def step(self, action):
        self.t += 1
        done = self.t[:, 0] == 2 + self.torch.arange(self.num_envs)
        extras, reward = {self.final_key: {"policy": self.t.clone()}}, self.t[:, 0].clone()
        self.t[done] = 0
        return {"policy": self.t}, reward, done, done & False, extras


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "other"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_batched_simulator_is_recorded_member_by_member(tmp_path, key, count):
    inner = gymnasium.wrappers.OrderEnforcing(Simulator(count, key))
    with pytest.raises(collector.UsageError, match="CollectVectorDataset"):
        CollectDataset(inner, tmp_path)
    with CollectVectorDataset(inner, tmp_path, keep_partial=False) as envs:
        envs.reset(seed=0)
        for step in range(6):
            envs.step(envs.unwrapped.torch.full((count, 1), 0.5).bfloat16())
            if step == 3:
                envs.flush()
    data = Dataset(tmp_path)
    assert len(data) == 2 * count + 1
    for episode, record in zip(data, data.records, strict=True):
        rows, lacks = list(range(3 + record.metadata["env_index"])), key == "other"
        assert episode["policy"][:, 0].tolist() == [*rows[:-1], rows[-1] - lacks]
        assert episode["reward"].tolist() == rows and record.terminated
        assert episode["action"][1:].tolist() == [[0.5]] * record.steps
        assert not lacks or episode["has_observation"].tolist() == [True] * record.steps + [False]


def test_auto_reset_holds_over_metadata_that_always_says_same_step(tmp_path):
    class Waiting(gymnasium.vector.VectorEnv):
        """As ManiSkill's vector wrapper with `auto_reset=False`."""

        num_envs, auto_reset = 1, False
        metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        single_observation_space = single_action_space = spaces.Discrete(9)

        def reset(self, *, seed=None, options=None):
            return np.array([1]), {}

        def step(self, actions):
            return np.array([2]), np.ones(1), np.array([True]), np.array([False]), {}

    with CollectVectorDataset(Waiting(), tmp_path) as envs:
        envs.reset()
        envs.step(np.array([3]))
    (episode,) = Dataset(tmp_path)
    assert episode["observ"].tolist() == [1, 2] and "has_observation" not in episode


POINT = spaces.Box(1, 2, (2,))
VARYING = {
    "sequence": spaces.Sequence(spaces.Discrete(5, start=1)),
    "stacked": spaces.Sequence(spaces.Dict(at=POINT, on=spaces.MultiBinary(2)), stack=True),
    "nested": spaces.Dict(legs=spaces.Sequence(spaces.Tuple([POINT, spaces.Discrete(2)])), t=POINT),
    "graph": spaces.Graph(POINT, spaces.Discrete(3)),
    "one of": spaces.OneOf([spaces.Discrete(3), POINT, spaces.Text(3)]),
}


class Sampled(gymnasium.Env):
    """Observes samples of the space in which it acts, and pays for what it was sent."""

    def __init__(self, kind):
        self.observation_space, self.action_space = (copy.deepcopy(VARYING[kind]) for _ in "ab")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        assert action in self.action_space
        return self.observation_space.sample(), len(repr(action)), self.t == 4, False, {}


def test_final_observations_mix_text_and_its_padding(tmp_path):
    inner = SyncVectorEnv([lambda: Sampled("one of")] * 4, autoreset_mode="SameStep")
    expected = []
    with CollectVectorDataset(inner, tmp_path) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(40):
            finals = envs.step(envs.action_space.sample())[-1].get("final_obs", ())
            expected += [value if choice == 2 else "" for choice, value in finals]
    stored = [
        episode["observ/2"][-1] for episode in Dataset(tmp_path) if len(episode["reward"]) == 5
    ]
    assert sorted(stored) == sorted(expected) and "" in stored and any(stored)


@pytest.mark.parametrize("kind", VARYING)
def test_spaces_of_varying_size_are_padded_and_replay(tmp_path, kind):
    names = {"one of": [], "nested": ["legs", "action/legs"]}.get(kind, ["observ", "action"])
    options = {"max_lengths": dict.fromkeys(names, 128)}
    collector.collect(lambda: Sampled(kind), tmp_path / "one", episodes=3, seed=0, **options)
    assert len(collector.replay(tmp_path / "one", lambda: Sampled(kind)).matched) == 3
    data = Dataset(tmp_path / "one")
    stored = collector.schema.spaces.leaf_columns(data.schema.action_space, "action")
    assert all(data.schema.columns[column.name] == column for column in stored)
    inner = SyncVectorEnv([lambda: Sampled(kind)] * 2, autoreset_mode="SameStep")
    with CollectVectorDataset(inner, tmp_path / "two", **options) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(4):
            envs.step(envs.action_space.sample())
    assert len(collector.replay(tmp_path / "two", lambda: Sampled(kind)).matched) == 2


def test_a_sequence_has_its_length_beside_it_and_may_not_outgrow_it(tmp_path):
    space = spaces.Dict(route=VARYING["sequence"])
    inner = Counter(9, space=space, observe=lambda t: {"route": tuple(range(1, t + 1))})
    with pytest.raises(SchemaError, match=r"max_lengths=\{'route': 32\}"):
        CollectDataset(inner, tmp_path)
    env = CollectDataset(inner, tmp_path, max_lengths={"route": 2})
    with env, pytest.raises(SchemaError, match="'route' got 3 items.*allows 2"):
        play(env)
    (episode,) = Dataset(tmp_path)
    assert episode["route"].tolist() == [[0, 0], [1, 0], [1, 2]]
    assert episode["route_length"].tolist() == [0, 1, 2]
    with pytest.raises(SchemaError, match="512 MiB"):
        CollectDataset(inner, tmp_path, max_lengths={"route": 10**12})
    inner.action_space = VARYING["sequence"]
    with pytest.raises(SchemaError, match=r"max_lengths=\{'action': 32\}\.$"):
        CollectDataset(inner, tmp_path, exclude=["route"])


class Ramp(Counter):
    def __init__(self, shift=0):
        ramp = np.add.outer(np.arange(32), np.arange(32))[..., None] * [1, 2, 3]
        look = lambda t: np.uint8(ramp + 5 * t + shift * (t == 2))  # noqa: E731
        super().__init__(space=spaces.Box(0, 255, (32, 32, 3), np.uint8), observe=look)


def test_lossy_frames_replay_within_a_stated_tolerance(tmp_path):
    pytest.importorskip("av")
    collector.collect(Ramp, tmp_path, episodes=2, codecs={"observ": "h264"})
    report = collector.replay(tmp_path, Ramp)
    assert report.ok and 20 < report.lossy["observ"] <= 36
    assert f"at least {report.lossy['observ']:.1f} dB" in str(report)
    differences = collector.replay(tmp_path, lambda: Ramp(30)).differences
    assert [(found.row, "PSNR" in found.detail) for found in differences] == [(2, True)] * 2
    with pytest.raises(SchemaError, match="'observ'.*codec"):
        CollectDataset(Counter(), tmp_path, codecs={"observ": "h264"})


@pytest.mark.parametrize("kind", KINDS)
def test_a_codec_for_no_column_gets_a_warning(tmp_path, kind):
    player = Player(kind, tmp_path, codecs={"imag": "delta"})
    player.play(3)
    with pytest.warns(CollectorWarning, match="codecs names 'imag'"):
        player.env.close()


def test_mean_return_leaves_out_what_is_not_finite(tmp_path):
    rewards = iter([1, 1, 1, 1, np.nan, 1, 2, 2, 1])
    make = lambda: gymnasium.wrappers.TransformReward(Counter(), lambda _: next(rewards))  # noqa: E731
    done = collector.collect(make, tmp_path, episodes=3)
    with pytest.warns(CollectorWarning, match="leaves out 1 episode"):
        assert done.mean_return == 4


def test_vector_recordings_and_steps_keep_what_is_known_of_their_environment(tmp_path):
    with CollectVectorDataset(gymnasium.make_vec("CartPole-v1", 2, "sync"), tmp_path / "a") as envs:
        envs.reset(seed=0)
        envs.step(np.array([0, 1]))
    recorded = Dataset(tmp_path / "a")
    with collector.StepWriter(tmp_path / "b", alignment="into", environment=recorded) as writer:
        writer.extend(recorded[0], stream=0)
    for data in (recorded, Dataset(tmp_path / "b")):
        assert (data.card["fps"], data.schema.env_spec["id"]) == (50, "CartPole-v1")
