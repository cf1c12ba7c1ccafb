"""Agents' names and spaces, and what calls return, in PettingZoo's parallel API and RLlib's."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from collector.errors import UsageError

#: RLlib's key for the game as a whole.
ALL = "__all__"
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


def folder_name(agent: Any) -> str:
    """The agent's name, with what a path cannot hold spelled as in a URL."""

    def spell(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    return re.sub(r"[^\w .,()-]|^[. ]|[. ]\Z", spell, str(agent)) or "%"
