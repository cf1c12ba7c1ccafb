"""CollectParallelDataset: records an environment in which several agents act."""

import functools
import numbers
import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import gymnasium
import numpy as np

from collector import _args
from collector._types import PathOrUrl, StorageOptions
from collector.errors import CollectorWarning, SchemaError, UsageError
from collector.formats.frames.codec import Codecs
from collector.index.listing import FolderSource
from collector.record.base import Recorder, storing
from collector.record.buffer import (
    DEFAULT_BUFFER_BYTES,
    UNOBSERVED,
    EpisodeBuffer,
)
from collector.record.layout import RowLayout
from collector.record.meter import with_fps
from collector.record.parallel_api import (
    ALL,
    Failures,
    agent_spaces,
    ended_agents,
    folder_name,
    naming,
    of_this_turn,
    split_reset,
    split_step,
    turn_taking,
)
from collector.schema import records
from collector.schema.environment import Environment
from collector.schema.values import as_array, as_metadata
from collector.storage.folder import Folder
from collector.write.callbacks import OnEpisode, wants_record
from collector.write.live import Live
from collector.write.publisher import (
    DEFAULT_PART_BYTES,
    DEFAULT_SHARD_BYTES,
    QUEUE_BYTES,
    Publisher,
)


@dataclass
class _Agent:
    buffer: EpisodeBuffer
    publisher: Publisher | None
    #: Its environment without a rate, which holds only while it gets a row with every step.
    untimed: Environment | None
    #: Whether it is in the game. Its buffer stops earlier if a value is refused.
    playing: bool = False
    #: The action that its next observation answers, and the rewards since.
    action: list[Any] | None = None
    reward: Any = None


class CollectParallelDataset(Recorder):
    """Stores one episode for each agent of a game, in a subfolder for each agent.

    `env` has one of PettingZoo's two APIs, or RLlib's with `"__all__"`; the wrapper passes for one
    of its class. The episodes of a game share `group` and `seed`, and have `metadata["agent"]`. An
    agent that joins late has `metadata["joined_at"]`, the number of game steps before its row 0.

    An agent gets a row whenever it gets an observation, with the rewards since its action summed.
    If its episode ends without one, the last row repeats the one before with `has_observation`
    false.

    Args:
        buffer_bytes: The agents share this much for running episodes, and as much for shards.
        path, format, info_keys, exclude, dtypes, max_lengths, keep_partial, on_episode,
            compression, codecs, shard_bytes, flush_seconds, part_bytes, block_rows,
            storage_options: As for `CollectDataset`, for every agent.
    """

    _RECORDING = ("_agents", "_in_game", "_on_episode", "_folder")

    def __init__(
        self,
        env: Any,
        path: PathOrUrl | Folder | None,
        format: str | None = None,
        *,
        info_keys: Iterable[str] = (),
        exclude: Iterable[str] = (),
        dtypes: Mapping[str, Any] | None = None,
        max_lengths: Mapping[str, int] | None = None,
        keep_partial: bool = True,
        on_episode: OnEpisode | None = None,
        compression: str | None = None,
        codecs: Codecs = None,
        shard_bytes: int = DEFAULT_SHARD_BYTES,
        flush_seconds: float | None = None,
        part_bytes: int = DEFAULT_PART_BYTES,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        block_rows: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise UsageError(
                f"CollectParallelDataset wraps an environment with one of PettingZoo's APIs or "
                f"RLlib's, got {type(env).__name__}."
            )
        self.env = env
        self._turns = turn_taking(env)
        wants_record(on_episode)
        self._on_episode, self._keep_partial = on_episode, keep_partial
        self._shard_bytes = _args.whole_number("shard_bytes", shard_bytes)
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        self._buffer_bytes = _args.whole_number("buffer_bytes", buffer_bytes)
        self._layout = functools.partial(
            RowLayout,
            info_keys=_args.names("info_keys", info_keys),
            exclude=_args.names("exclude", exclude),
            dtypes=dtypes,
            max_lengths=max_lengths,
            codecs=codecs,
        )
        for agent in getattr(env, "possible_agents", None) or ():
            with naming(agent):
                self._layout(*agent_spaces(env, agent))
        self._publisher = functools.partial(
            Publisher,
            format=format,
            compression=compression,
            codecs=codecs,
            flush_seconds=flush_seconds,
            block_rows=block_rows,
            threads=1,
        )
        self._folder = None
        if path is not None:  # This checks the options, and makes the folder.
            self._folder = self._publisher(path, storage_options=storage_options).folder
        self._agents: dict[Hashable, _Agent] = {}
        self._folder_names: dict[Hashable, str] = {}
        #: The agents that have an episode in this game.
        self._in_game: dict[Hashable, _Agent] = {}
        self._group: str | None = None
        self._seed: int | None = None
        self._tags: dict[str, Any] = {}
        self._steps = 0
        #: In a game of turns, what the agents have earned before their first one.
        self._early_rewards: dict[Hashable, Any] = {}
        #: `_stepping` is still true if the last step was interrupted, so that a row may be missing.
        self._running = self._stepping = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"CollectParallelDataset has no attribute {name!r}")
        return getattr(self.env, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries that take these environments ask `isinstance`, and neither is imported here."""
        return cast(type, self.env.__class__)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __repr__(self) -> str:
        return f"CollectParallelDataset({self.env!r})"

    def __enter__(self) -> "CollectParallelDataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Start a game. The episodes of the one before that are still running are cut short."""
        given = {"seed": seed, "options": options}
        given = {key: value for key, value in given.items() if value is not None}
        if not self._prepare():
            return self.env.reset(**given)
        self._end_game()
        for own in self._agents.values():
            if own.publisher:
                own.publisher.wait_for_room()
        result = self.env.reset(**given)
        if (game := self._turns) is None:
            observations, infos = split_reset(result)
        else:
            observe = game.observe if game is self.env else result[0].__getitem__
            observations, infos = of_this_turn(game, observe, ()), game.infos
        self._group, self._seed, self._tags, self._steps = records.new_id(), seed, {}, 0
        self._running, self._stepping, self._early_rewards = True, True, {}
        with Failures() as failures:
            for agent, observation in observations.items():
                with failures, naming(agent):
                    self._join(agent, observation, infos.get(agent, {}), None)
            self._stepping = False
        return result

    def step(self, actions: Any) -> Any:
        """Take and record a step. Actions that cannot be stored are refused before it is taken."""
        if not self._prepare():
            return self.env.step(actions)
        if self._turns is self.env:
            return self._take_turn(actions)
        if not isinstance(actions, Mapping):
            raise UsageError(f"step takes a dict of actions by agent, got {actions!r}.")
        if not self._running:
            return self._step_unrecorded(actions)
        game, given = self._turns, actions
        if game is not None:
            given = {agent: actions[agent] for agent in actions if agent == game.agent_selection}
        result = self._send(given, actions)
        observations, rewards, terminated, truncated, infos = split_step(result)
        if game is not None:
            ended = [agent for agent in observations if terminated[agent] or truncated[agent]]
            observations = of_this_turn(game, observations.__getitem__, ended)
        self._record(observations, rewards, terminated, truncated, infos)
        return result

    def _take_turn(self, action: Any) -> Any:
        """A step of the AEC API. One that only removes an ended agent may pass the turn on."""
        game = self.env
        agent, over = game.agent_selection, ended_agents(game)
        if not self._running and agent not in over:
            return self._step_unrecorded(action)
        result = self._send({} if agent in over else {agent: action}, action)
        now_over = ended_agents(game)
        ended = [other for other in now_over if other not in over]
        observations = dict(of_this_turn(game, game.observe, ended))
        for other in list(observations):
            own = self._in_game.get(other)
            waiting = own is not None and own.playing and own.action is None
            if other not in ended and (other in now_over or waiting):
                del observations[other]
        rewards = {} if agent in over else game.rewards
        self._steps -= agent in over
        self._record(observations, rewards, game.terminations, game.truncations, game.infos)
        return result

    def _send(self, actions: Mapping[Any, Any], argument: Any) -> Any:
        sent = []
        for agent, action in actions.items():
            own = self._in_game.get(agent)
            if own is not None and own.buffer.running and own.action is None:
                with naming(agent):
                    sent.append((own, own.buffer.encode_action(action)))
        self._stepping = True
        result = self.env.step(argument)
        for own, copy in sent:
            own.action = copy
        return result

    def _step_unrecorded(self, actions: Any) -> Any:
        message = "This step is not recorded, because no game is running: call reset() first."
        warnings.warn(message, CollectorWarning, stacklevel=3)
        return self.env.step(actions)

    def annotate(self, **values: Mapping[Any, Any]) -> None:
        """Store values, each a dict by agent, beside those agents' latest observations."""
        for agent, own in self._by_agent("annotate", values).items():
            with naming(agent):
                self._in_game[agent].buffer.annotate(own)

    def annotate_action(self, **values: Mapping[Any, Any]) -> None:
        """Store values, each a dict by agent, beside the actions that are about to be sent."""
        for agent, own in self._by_agent("annotate_action", values).items():
            with naming(agent):
                self._in_game[agent].buffer.annotate_action(own)

    def tag(self, which: Any = None, /, **metadata: Any) -> None:
        """Add JSON metadata to all episodes of this game, or to those of one agent or a list."""
        if "agent" in metadata:
            raise SchemaError("The recorder sets the tag 'agent' itself. Choose another name.")
        if not self._records:
            return
        named = () if which is None else which if isinstance(which, list | set) else [which]
        self._require("tag", named)
        if which is None:
            self._tags = as_metadata(self._tags | metadata)
        for agent in self._in_game if which is None else named:
            if self._in_game[agent].buffer.current:
                self._in_game[agent].buffer.tag(metadata)

    def flush(self, partial: bool = False) -> None:
        """Publish every finished episode; with `partial`, the running ones' rows so far too."""
        with Failures() as failures:
            for own in self._agents.values() if self._records else ():
                with failures:
                    own.buffer.flush(partial)
                    if own.publisher:
                        own.publisher.flush()

    def close(self) -> None:
        """Publish everything and close the environment. If writing fails, `flush` tries again."""
        if not self._records:
            getattr(self.env, "close", lambda: None)()
            return
        with Failures() as failures:
            with failures:
                self._end_game()
            for own in self._agents.values():
                if own.publisher:
                    with failures:
                        own.publisher.close()
            if hasattr(self.env, "close"):
                self.env.close()
        if everyone := [own.buffer.tracks for own in self._agents.values()]:
            everyone[0].unseen = set.intersection(*(tracks.unseen for tracks in everyone))
            everyone[0].unused = set.intersection(*(tracks.unused for tracks in everyone))
            everyone[0].unused_codecs = set.intersection(*(t.unused_codecs for t in everyone))
            everyone[0].unused_lengths = set.intersection(*(t.unused_lengths for t in everyone))
            everyone[0].warn_of_unseen_keys()

    def _attach(self, live: Live) -> None:
        live.sources.append(FolderSource(storing(self._folder)))
        for own in list(self._agents.values()):
            own.buffer.show_to(live, storing(own.publisher))

    def _prepare(self) -> bool:
        """Returns whether this is the recorder itself, and not a deep copy."""
        if not self._records:
            return False
        if self._stepping:
            self._end_game()
        for own in self._in_game.values():
            if own.publisher is not None and own.publisher.needs_check:
                own.publisher.check()
        return True

    def _end_game(self) -> None:
        self._running = False
        with Failures() as failures:
            for own in self._in_game.values():
                with failures:
                    own.playing = False
                    own.buffer.finish()
            self._in_game, self._stepping = {}, False

    def _require(self, method: str, agents: Iterable[Any]) -> None:
        self._prepare()
        if not self._in_game:
            raise UsageError(f"{method}() needs a game. Call it after reset().")
        for agent in agents:
            if agent not in self._in_game:
                raise UsageError(
                    f"{method}() got the agent {agent!r}, which has no episode in this game. "
                    f"These have: {', '.join(map(repr, self._in_game))}."
                )

    def _by_agent(self, method: str, values: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
        turned: dict[Any, dict[str, Any]] = {}
        if not self._records:
            return turned
        for name, by_agent in values.items():
            if not isinstance(by_agent, Mapping):
                raise UsageError(f"{method}() takes {name}= as a dict by agent, got {by_agent!r}.")
            for agent, value in by_agent.items():
                turned.setdefault(agent, {})[name] = value
        self._require(method, turned)
        return turned

    def _record(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        terminated: Mapping[Any, Any],
        truncated: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        self._steps += 1
        game = bool(terminated.get(ALL)), bool(truncated.get(ALL))
        # PettingZoo lists who is left. RLlib's `agents` need not be kept up to date.
        listed = None if ALL in terminated else getattr(self.env, "agents", None)
        present = None if listed is None else set(listed)
        with Failures() as failures:
            playing = [agent for agent, own in self._in_game.items() if own.playing]
            for agent in dict.fromkeys([*playing, *observations]):
                own, info = self._in_game.get(agent), infos.get(agent, {})
                ending = bool(terminated.get(agent)), bool(truncated.get(agent))
                ending = ending if any(ending) else game
                stays = not any(ending) and (present is None or agent in present)
                with failures, naming(agent):
                    if own is not None and own.playing:
                        own.playing = stays
                        observation = observations.get(agent, UNOBSERVED)
                        self._advance(agent, observation, rewards.get(agent), ending, info)
                    elif stays:
                        reward = _sum(self._early_rewards.pop(agent, None), rewards.get(agent))
                        self._join(agent, observations[agent], info, reward)
            for agent in rewards.keys() - self._in_game.keys() if self._turns is not None else ():
                self._early_rewards[agent] = _sum(self._early_rewards.get(agent), rewards[agent])
            self._running = not any(game) and (present is None or bool(present))
            self._stepping = False

    def _advance(
        self, agent: Any, observation: Any, reward: Any, ending: tuple[bool, bool], info: Any
    ) -> None:
        own = self._in_game[agent]
        if not own.buffer.running:
            return
        reward = _sum(own.reward, reward)
        if observation is UNOBSERVED and own.playing:
            own.reward = None if reward is None else as_array("reward", reward).copy()
            return own.buffer.describe(own.untimed)
        action, own.action, own.reward = own.action, None, None
        if action is None:
            warnings.warn(
                f"Agent {agent!r} got no action before this step, so its row holds a zero action.",
                CollectorWarning,
                stacklevel=4,
            )
            action = [track.zero() for track in own.buffer.tracks.action]
        if reward is None:
            reward = np.zeros(own.buffer.tracks.reward.shape or (), np.float32)
        own.buffer.step(action, observation, reward, *ending, info)
        if not own.playing and not any(ending):
            own.buffer.finish()

    def _join(self, agent: Any, observation: Any, info: Any, reward: Any) -> None:
        own = self._in_game[agent] = self._agents.get(agent) or self._add_agent(agent)
        own.playing, own.action, own.reward = True, None, None
        name = agent if isinstance(agent, str | numbers.Integral) else str(agent)
        metadata = {"agent": name, **self._tags}
        if self._steps:
            metadata["joined_at"] = self._steps
        if reward is not None and (earned := as_array("reward", reward)).any():
            metadata["joining_reward"] = earned  # Row 0 has no place for it.
        self._share_memory(own)
        own.buffer.begin(observation, info, self._seed, self._group, as_metadata(metadata))

    def _add_agent(self, agent: Any) -> _Agent:
        spaces: tuple[gymnasium.Space[Any], gymnasium.Space[Any]] = agent_spaces(self.env, agent)
        layout, publisher = self._layout(*spaces), None
        if self._folder is not None:
            taken = self._folder_names.values()
            name = self._folder_names.get(agent) or folder_name(
                agent, self._folder.subfolders(), taken
            )
            self._folder_names[agent] = name
            publisher = self._publisher(self._folder.child(name))
        environment = layout.describe(self.env)
        untimed = environment and with_fps(environment, None)
        buffer = EpisodeBuffer(
            layout,
            publisher,
            environment if self._turns is None else untimed,
            on_episode=self._on_episode,
            keep_partial=self._keep_partial,
        )
        if self._live is not None and self._live.attached:
            buffer.show_to(self._live, storing(publisher))
        own = self._agents[agent] = _Agent(buffer, publisher, untimed)
        return own

    def _share_memory(self, newcomer: _Agent) -> None:
        """Halve everyone's share whenever the number of agents in the game has doubled."""
        count = len(self._in_game)
        ways = 1 << (count - 1).bit_length()
        share = max(1, self._buffer_bytes // ways)
        for own in self._in_game.values() if count == ways // 2 + 1 else [newcomer]:
            own.buffer.limit(min(self._part_bytes, share))
            if own.publisher:
                own.publisher.shard_bytes = min(self._shard_bytes, share)
                own.publisher.queue_bytes = QUEUE_BYTES // ways


def _sum(earlier: Any, reward: Any) -> Any:
    if earlier is None or reward is None:
        return earlier if reward is None else reward
    return np.add(as_array("reward", earlier), as_array("reward", reward), dtype=np.float64)
