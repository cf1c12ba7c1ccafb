"""Agents' names and spaces, and what calls return, in PettingZoo's parallel API and RLlib's."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import gymnasium

from collector.errors import SchemaError, UsageError

#: RLlib's key for the game as a whole.
ALL = "__all__"
_RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\.|\Z)")
ByAgent = Mapping[Any, Any]


def agent_spaces(env: Any, agent: Any) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """An agent's observation space and action space."""
    return _space(env, "observation_space", agent), _space(env, "action_space", agent)


def _space(env: Any, name: str, agent: Any) -> gymnasium.Space[Any]:
    found = getattr(env, name, None)
    if callable(found):
        found = found(agent)
    elif agent in (several := getattr(env, f"{name}s", None) or ()):
        found = several[agent]
    elif isinstance(found, Mapping) and agent in found.keys():  # noqa: SIM118 (`in` asks a space)
        found = found[agent]
    elif found is None and hasattr(env, f"get_{name}"):
        found = getattr(env, f"get_{name}")(agent)
    if not isinstance(found, gymnasium.Space):
        raise UsageError(
            f"{type(env).__name__} has no Gymnasium {name} for agent {agent!r}. Give it a method "
            f"{name}(agent), a dict {name}s, or one {name} for all agents."
        )
    return found


def split_reset(result: Any) -> tuple[ByAgent, ByAgent]:
    """Observations and infos. Older releases return only the observations."""
    pair = result if isinstance(result, tuple) else (result, {})
    if len(pair) != 2 or not all(isinstance(item, Mapping) for item in pair):
        raise UsageError(
            "reset must return observations and infos as dicts by agent. For one agent, use "
            "CollectDataset."
        )
    return pair[0], pair[1]


def split_step(result: Any) -> tuple[ByAgent, ...]:
    """Observations, rewards, terminations, truncations and infos, also from the older four."""
    if len(result) not in (4, 5) or not all(isinstance(item, Mapping) for item in result):
        raise UsageError("step must return five dicts by agent. For one agent, use CollectDataset.")
    if len(result) == 5:
        return tuple(result)
    observations, rewards, dones, infos = result
    truncated = {
        agent: done and infos.get(agent, {}).get("TimeLimit.truncated", False)
        for agent, done in dones.items()
    }
    terminated = {agent: done and not truncated[agent] for agent, done in dones.items()}
    return observations, rewards, terminated, truncated, infos


def folder_name(agent: Any, existing: Collection[str] = (), taken: Collection[str] = ()) -> str:
    """The agent's name, with what a path cannot hold spelled as in a URL.

    So is the first letter of a name that Windows reserves, and every letter of one that differs
    only in case from a folder that is `existing` or `taken`. An existing folder keeps its name.
    """

    def spell(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    name = re.sub(r"[^\w .,()-]|^[. ]|[. ]\Z", spell, str(agent)) or "%"
    if name in existing and name not in taken:
        return name
    if _RESERVED_ON_WINDOWS.match(name):
        name = re.sub(r"^.", spell, name)
    if _folded(name) in map(_folded, {*existing, *taken} - {name}):
        name = re.sub(r"%..|([^\W\d_])", lambda m: spell(m) if m[1] else m[0], name)
    if name in taken:
        raise SchemaError(f"It would share the folder {name!r} with another. Rename one of them.")
    return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def turn_taking(env: Any) -> Any:
    """The PettingZoo game with the AEC API that `env` is, or that it steps a turn at a time."""
    if hasattr(env, "agent_iter"):
        return env
    return env.aec_env if type(env).__name__ == "turn_based_aec_to_parallel_wrapper" else None


def of_this_turn(game: Any, observe: Callable[[Any], Any], ended: Collection[Any]) -> ByAgent:
    """The observations of the agent whose turn it is, and of those that have just ended."""
    seen = [*ended, game.agent_selection] if game.agent_selection in game.agents else ended
    return {agent: observe(agent) for agent in dict.fromkeys(seen)}


def ended_agents(game: Any) -> list[Any]:
    return [agent for agent in game.agents if game.terminations[agent] or game.truncations[agent]]


@contextlib.contextmanager
def naming(agent: Any) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"Agent {agent!r}: {error}") from error


class Failures:
    """Nested in itself, it holds back errors until the outer block ends, then raises the first.

    So one agent's failure costs the others nothing.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._first: BaseException | None = None

    def __enter__(self) -> "Failures":
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._depth -= 1
        if self._depth and isinstance(error, Exception):
            self._first = self._first or error
            return True
        if not self._depth and error is None and self._first is not None:
            raise self._first
        return False
