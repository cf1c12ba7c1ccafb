import pickle

import numpy as np
import pytest
from gymnasium import spaces
from toys import Counter, assert_same

import collector
from collector import CollectParallelDataset, Dataset, SchemaError, UsageError


class Game:
    """PettingZoo's API. Each agent is in the game for a span of steps, and observes the step."""

    def __init__(self, **spans):
        self.spans = spans or {"early": (0, 2), "stays": (0, 5), "late": (2, 4)}
        self.possible_agents = list(self.spans)
        self.closed = False

    def observation_space(self, agent):
        if agent == "late":
            return spaces.Dict(t=spaces.Box(0, 9, (2,), np.uint8))
        return spaces.Discrete(1000)

    def action_space(self, agent):
        return spaces.Box(0, 9, (1,)) if agent == "late" else spaces.Discrete(1000)

    def observe(self, agent):
        return {"t": np.full(2, self.t, np.uint8)} if agent == "late" else self.t

    def _advance(self):
        self.agents = [a for a, (first, last) in self.spans.items() if first <= self.t < last]
        return [a for a, (first, last) in self.spans.items() if first <= self.t <= last]

    def reset(self, seed=None, options=None):
        self.t = 0
        seen = self._advance()
        return {a: self.observe(a) for a in seen}, {a: {"x": 7} for a in seen}

    def step(self, actions):
        self.t += 1
        seen = self._advance()
        ended = {a: a not in self.agents for a in seen}
        return (
            {a: self.observe(a) for a in seen},
            dict.fromkeys(seen, 10.0 * self.t),
            {a: ended[a] and a != "stays" for a in seen},
            {a: ended[a] and a == "stays" for a in seen},
            {a: {"x": 7 + self.t} if a != "early" else {} for a in seen},
        )

    def close(self):
        self.closed = True


def act(env):
    return env.step({a: [env.t + 1] if a == "late" else env.t + 1 for a in env.agents})


def play(env, seed=None):
    env.reset(seed=seed)
    while env.agents:
        act(env)


def rows(path, name="observ"):
    return [episode[name].tolist() for episode in Dataset(path)]


def test_agents_join_late_leave_early_and_differ_in_their_spaces(tmp_path, format):
    with CollectParallelDataset(Game(), tmp_path, format, info_keys=["x"]) as env:
        play(env, seed=4)
        play(env)
    assert env.closed and sorted(p.name for p in tmp_path.iterdir()) == ["early", "late", "stays"]
    assert rows(tmp_path / "early") == rows(tmp_path / "early", "action") == [[0, 1, 2]] * 2
    assert rows(tmp_path / "stays", "reward") == [[0, 10, 20, 30, 40, 50]] * 2
    assert_same(
        Dataset(tmp_path / "late")[0],
        {
            "t": np.uint8([[2, 2], [3, 3], [4, 4]]),
            "action": np.float32([[0], [3], [4]]),
            "reward": np.float32([0, 30, 40]),
            "info/x": np.array([9, 10, 11]),
        },
    )
    early, stays, late = (Dataset(tmp_path / agent).records for agent in env.possible_agents)
    assert [r.group for r in early] == [r.group for r in stays] == [r.group for r in late]
    assert len({r.group for r in early} - {None}) == 2
    assert [r.seed for r in late] == [4, None]
    assert (early[0].terminated, stays[0].terminated, stays[0].truncated) == (True, False, True)
    assert early[0].metadata == {"agent": "early"}
    assert late[0].metadata == {"agent": "late", "joined_at": 2, "joining_reward": 20}
    assert Dataset(tmp_path / "late").schema.action_space == env.action_space("late")
    assert all(collector.verify(folder).ok for folder in tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["classic.rps_v2", "test.example_envs.generated_agents_parallel_v0"]
)
def test_real_pettingzoo_games_are_stored_as_a_plain_loop_sees_them(tmp_path, name):
    make = pytest.importorskip(f"pettingzoo.{name}").parallel_env

    def trace(env):
        rng, seen = np.random.default_rng(0), {}
        for agent, observation in env.reset(seed=1)[0].items():
            seen[agent] = [(observation, 0, 0)]
        for _ in range(40):
            if not env.agents:
                break
            actions = {a: rng.integers(env.action_space(a).n) for a in env.agents}
            observations, rewards, *_ = env.step(actions)
            for a, observation in observations.items():
                row = (observation, actions[a], rewards[a]) if a in actions else (observation, 0, 0)
                seen.setdefault(a, []).append(row)
        env.close()
        return {agent: steps for agent, steps in seen.items() if len(steps) > 1}

    def build():
        env = make()
        if hasattr(env, "_obs_spaces"):  # Its observations are samples, and not seeded by reset.
            space_of = env.observation_space
            env.observation_space = lambda a: (space_of(a).seed(env.num_agents), space_of(a))[1]
        return env

    recorded = trace(CollectParallelDataset(build(), tmp_path))
    assert len(recorded) > 1 and set(recorded) == {p.name for p in tmp_path.iterdir()}
    if "rps" in name:
        assert pickle.dumps(recorded) == pickle.dumps(trace(build()))
    for agent, steps in recorded.items():
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        (episode,) = Dataset(tmp_path / agent)
        assert_same(
            episode, {"observ": observations, "action": actions, "reward": np.float32(rewards)}
        )


@pytest.mark.filterwarnings("ignore")
def test_it_passes_for_a_pettingzoo_environment(tmp_path):
    pettingzoo = pytest.importorskip("pettingzoo")
    rps = pytest.importorskip("pettingzoo.classic.rps_v2")
    with CollectParallelDataset(rps.parallel_env(), tmp_path) as env:
        assert isinstance(env, pettingzoo.ParallelEnv) and isinstance(env, CollectParallelDataset)
        pytest.importorskip("pettingzoo.test").parallel_api_test(env, num_cycles=20)
    assert Dataset([tmp_path / "player_0", tmp_path / "player_1"]).steps == 60


@pytest.mark.filterwarnings("error::collector.CollectorWarning")
@pytest.mark.parametrize("how", ["to the end", "until it is decided", "converted"])
def test_each_player_of_a_turn_based_game_has_its_own_moves(tmp_path, how):
    game = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env()
    conversions = pytest.importorskip("pettingzoo.utils.conversions")
    inner = conversions.turn_based_aec_to_parallel(game) if how == "converted" else game
    seen = {"player_1": [], "player_2": []}
    with CollectParallelDataset(inner, tmp_path) as env:
        env.reset(seed=0)
        for move in [0, 3, 1, 4, 2]:
            seen[game.agent_selection].append(game.last()[0]["observation"].tolist())
            env.step(dict.fromkeys(seen, move) if how == "converted" else move)
        for _ in env.agent_iter() if how == "to the end" else ():
            env.step(None)
    for agent, moves, result in [("player_1", [0, 1, 2], 1), ("player_2", [3, 4], -1)]:
        (episode,), (record,) = Dataset(tmp_path / agent), Dataset(tmp_path / agent).records
        assert episode["action"][1:].tolist() == moves
        assert episode["observation"][:-1].tolist() == seen[agent]
        assert episode["observation"][-1].sum() == 5
        assert (record.total_reward, record.terminated) == (result, True)


@pytest.mark.filterwarnings("ignore")
def test_a_turn_based_game_is_stored_as_its_own_loop_sees_it(tmp_path):
    rps = pytest.importorskip("pettingzoo.classic.rps_v2")
    with CollectParallelDataset(rps.env(), None) as env:
        pytest.importorskip("pettingzoo.test").api_test(env, num_cycles=20)
    rng, seen = np.random.default_rng(0), {"player_0": [], "player_1": []}
    with CollectParallelDataset(rps.env(), tmp_path) as env:
        env.reset(seed=0)
        for agent in env.agent_iter():
            observation, reward, terminated, truncated, _ = env.last()
            action = None if terminated or truncated else int(rng.integers(3))
            seen[agent].append((int(observation), reward, action))
            env.step(action)
    for agent, rows in seen.items():
        observations, rewards, actions = map(list, zip(*rows, strict=True))
        (episode,) = Dataset(tmp_path / agent)
        assert episode["observ"].tolist() == observations
        assert (episode["reward"].tolist(), episode["action"].tolist()) == (
            rewards,
            [0, *actions[:-1]],
        )


class Script:
    """RLlib's API, returning what it is told to."""

    observation_space = action_space = spaces.Discrete(99)

    def __init__(self, first, *steps):
        self.first, self.steps = first, list(steps)

    def reset(self, *, seed=None, options=None):
        return self.first

    def step(self, actions):
        return self.steps.pop(0)


GOES_ON = {"__all__": False}


@pytest.mark.parametrize("part_bytes", [1, 2**20])
def test_agents_that_take_turns_get_the_rewards_since_their_actions(tmp_path, format, part_bytes):
    inner = Script(
        ({"x": 1}, {}),
        ({"o": 2}, {"x": 0.5}, GOES_ON, GOES_ON, {}),
        ({"x": 3}, {"x": 1, "o": 2}, GOES_ON, GOES_ON, {}),
        ({"o": 4}, {"x": 3}, GOES_ON, GOES_ON, {}),
        ({"o": 5}, {"x": -1, "o": 1}, {"__all__": True}, GOES_ON, {"__common__": {}}),
    )
    with CollectParallelDataset(inner, tmp_path, format, part_bytes=part_bytes) as env:
        env.reset()
        for turn, agent in enumerate("xoxo"):
            env.step({agent: 11 + turn})
    x, o = Dataset(tmp_path / "x"), Dataset(tmp_path / "o")
    assert_same(
        x[0],
        {
            "observ": np.array([1, 3, 3]),
            "action": np.array([0, 11, 13]),
            "reward": np.float32([0, 1.5, 2]),
            "has_observation": np.array([True, True, False]),
        },
    )
    expected = {"observ": [2, 4, 5], "action": [0, 12, 14], "reward": np.float32([0, 2, 1])}
    assert_same(o[0], {name: np.array(values) for name, values in expected.items()})
    assert x.records[0].terminated and o.records[0].terminated
    assert collector.verify(tmp_path / "x").ok


def test_all_ends_the_agents_that_have_no_flag_of_their_own(tmp_path):
    last = ({0: 2, 1: 2}, {}, {0: True, "__all__": False}, {"__all__": True}, {})
    inner = Script(({0: 1, 1: 1}, {}), last, last)
    inner.observation_spaces = {0: spaces.Discrete(3), 1: spaces.Discrete(4)}
    inner.action_space = spaces.Dict({0: spaces.Discrete(5), 1: spaces.Discrete(6)})
    with CollectParallelDataset(inner, tmp_path) as env:
        env.reset()
        env.step({0: 1, 1: 1})
        with pytest.warns(collector.CollectorWarning, match="not recorded"):
            env.step({0: 1, 1: 1})
    zero, one = Dataset(tmp_path / "0"), Dataset(tmp_path / "1")
    found = [(r.terminated, r.truncated, r.metadata) for r in (*zero.records, *one.records)]
    assert found == [(True, False, {"agent": 0}), (False, True, {"agent": 1})]
    assert (one.schema.observation_space.n, one.schema.action_space.n) == (4, 6)


def test_the_older_four_dicts_work(tmp_path):
    infos = {"b": {"TimeLimit.truncated": True}}
    last = ({"a": 2, "b": 3}, {"a": 1}, {"a": True, "b": True, "__all__": True}, infos)
    with CollectParallelDataset(Script({"a": 1, "b": 1}, last), tmp_path) as env:
        env.reset()
        with pytest.warns(collector.CollectorWarning, match="'b' got no action"):
            env.step({"a": 4})
    data = Dataset([tmp_path / "a", tmp_path / "b"])
    assert [(r.terminated, r.truncated) for r in data.records] == [(True, False), (False, True)]
    assert [episode["action"].tolist() for episode in data] == [[0, 4], [0, 0]]


def test_an_agent_that_returns_starts_a_new_episode_and_a_dead_one_none(tmp_path):
    def step(t, done):
        return {"a": t}, {"a": 0}, {"a": done, "__all__": False}, {}, {}

    inner = Script(({"a": 0}, {}), step(1, True), step(2, True), step(3, False), step(4, True))
    with CollectParallelDataset(inner, tmp_path) as env:
        env.reset()
        for _ in range(4):
            env.step({"a": 1})
    assert rows(tmp_path / "a") == [[0, 1], [3, 4]]
    assert len({record.group for record in Dataset(tmp_path / "a").records}) == 1


@pytest.mark.parametrize("keep", [True, False])
def test_cut_episodes_are_marked_or_dropped(tmp_path, keep):
    with CollectParallelDataset(Game(), tmp_path, keep_partial=keep) as env:
        for _ in range(2):
            env.reset()
            act(env)
            act(env)
    assert rows(tmp_path / "early") == [[0, 1, 2]] * 2
    found = [(r.steps, r.terminated, r.truncated) for r in Dataset(tmp_path / "stays").records]
    assert found == [(2, False, False)] * 2 * keep
    assert not len(Dataset(tmp_path / "late"))


@pytest.mark.parametrize("flush_seconds", [0, 60])
def test_annotations_and_tags_go_by_agent(tmp_path, flush_seconds):
    called = []
    options = {
        "flush_seconds": flush_seconds,
        "on_episode": lambda e, record: called.append(record),
    }
    with CollectParallelDataset(Game(), tmp_path, **options) as env:
        with pytest.raises(UsageError, match="reset"):
            env.tag(policy="random")
        observations, _ = env.reset()
        env.tag(policy="random")
        with pytest.raises(UsageError, match="'late'.*no episode"):
            env.annotate(value={"late": 1})
        with pytest.raises(UsageError, match="dict by agent"):
            env.annotate(value=1)
        while env.agents:
            env.annotate(value=dict.fromkeys(observations, env.t + 1))
            env.annotate_action(log_prob=dict.fromkeys(env.agents, -1.0 - env.t))
            observations = act(env)[0]
        env.tag("early", won=True)
    assert rows(tmp_path / "early", "value") == [[1, 2, 3]]
    assert rows(tmp_path / "late", "value") == [[3, 4, 5]]
    assert rows(tmp_path / "late", "log_prob") == [[0, -3, -4]]
    tags = {record.metadata["agent"]: record.metadata for record in called}
    assert tags["early"] == {"agent": "early", "policy": "random", "won": True}
    assert tags["late"]["policy"] == "random" and "won" not in tags["late"]
    assert Dataset(tmp_path / "early").records[0].metadata == tags["early"]


def test_one_agents_bad_value_costs_the_others_nothing(tmp_path):
    inner = Game(a=(0, 4), b=(0, 4))
    inner.observe = lambda agent: 0.5 if (agent, inner.t) == ("a", 2) else inner.t
    with CollectParallelDataset(inner, tmp_path) as env:
        env.reset()
        with pytest.raises(SchemaError, match="Agent 'b'.*'action'"):
            env.step({"a": 9, "b": 1.5})
        act(env)
        with pytest.raises(SchemaError, match="Agent 'a'.*'observ'"):
            act(env)
        act(env)
        act(env)
    assert (rows(tmp_path / "a", "action"), rows(tmp_path / "b")) == ([[0, 1]], [[0, 1, 2, 3, 4]])


def test_what_cannot_be_recorded_is_refused_early(tmp_path):
    inner = Game()
    with pytest.raises(UsageError, match="zip"):
        CollectParallelDataset(inner, tmp_path, "zip")
    inner.observation_space = lambda agent: spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(SchemaError, match="Agent 'early'.*Sequence"):
        CollectParallelDataset(inner, tmp_path)
    with pytest.raises(UsageError, match="CollectDataset"):
        CollectParallelDataset(Counter(), tmp_path).reset()


def test_folder_names_suit_macos_and_windows_and_stay(tmp_path):
    (tmp_path / "nul").mkdir()
    names = {"Red": "Red", "red": "%72%65%64", "aux": "%61ux", "nul": "nul"}
    for order in (names, reversed(names)):
        with CollectParallelDataset(Game(**dict.fromkeys(order, (0, 1))), tmp_path) as env:
            play(env)
    assert len(list(tmp_path.iterdir())) == len(names)
    for agent, folder in names.items():
        assert [r.metadata["agent"] for r in Dataset(tmp_path / folder).records] == [agent] * 2


def test_any_name_gives_a_subfolder(tmp_path):
    names = {"..": "%2E%2E", "red/1": "red%2F1", "é 1": "é 1", "": "%", "%": "%25"}
    with CollectParallelDataset(Game(**dict.fromkeys(names, (0, 1))), tmp_path / "run") as env:
        play(env)
    assert [p.name for p in tmp_path.iterdir()] == ["run"]
    for agent, folder in names.items():
        assert Dataset(tmp_path / "run" / folder).records[0].metadata == {"agent": agent}


def test_the_agents_share_one_memory_budget(tmp_path, format):
    inner = Game(a=(0, 999), b=(0, 999))
    with CollectParallelDataset(inner, tmp_path, format, buffer_bytes=800, flush_seconds=0) as env:
        env.reset()
        for _ in range(70):
            act(env)
        assert Dataset(tmp_path / "a").steps == Dataset(tmp_path / "b").steps == 59
        env.flush(partial=True)
        assert Dataset(tmp_path / "b").steps == 70
    assert rows(tmp_path / "a") == [list(range(71))]


def test_a_pickled_copy_stores_only_what_it_adds(tmp_path):
    with CollectParallelDataset(Game(), tmp_path, flush_seconds=60) as env:
        play(env, seed=0)
        env.reset(seed=1)
        act(env)
        with pickle.loads(pickle.dumps(env)) as copy:
            assert type(copy) is CollectParallelDataset
            play(copy, seed=2)
    found = sorted((r.seed, r.steps) for r in Dataset(tmp_path / "stays").records)
    assert found == [(0, 5), (1, 1), (2, 5)]
