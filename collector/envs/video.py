"""`RecordEpisodeVideo`: an mp4 or GIF of each episode."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from collector import _args
from collector._files import temporary_in
from collector._types import Array, PathOrUrl
from collector.envs._common import ByKind
from collector.envs.encoders import GifEncoder, Mp4Encoder, require_av
from collector.envs.frames import rendered
from collector.errors import StorageError, UsageError


class RecordEpisodeVideo(ByKind):
    """Write what `render()` shows as one "mp4" or "gif" for every `every`-th episode.

    It goes around a Gymnasium environment or a multi-agent one (both of PettingZoo's APIs, or
    dicts with "__all__"), whose episode ends when all agents are done. A relative `folder`
    is taken under `log_dir`. Files are named `training-000000.mp4` or `evaluation-000000.mp4`, by
    the attribute `training` when the episode starts. Numbers go on from those in the folder, so no
    file is overwritten, and `videos` lists the files written.

    A video has the frame after `reset` and one for each step, and appears when it is complete. An
    episode cut short by `reset` or `close` is kept, unless it has no step.
    """

    env: Any

    def __init__(
        self,
        env: Any,
        folder: PathOrUrl = "videos",
        *,
        log_dir: PathOrUrl = ".",
        format: str = "mp4",
        training: bool = True,
        fps: float | None = None,
        every: int = 1,
    ) -> None:
        if isinstance(env, VectorEnv) or not hasattr(env, "render"):
            raise UsageError(
                f"RecordEpisodeVideo needs one environment that renders, got {type(env).__name__}. "
                "For a vector environment, use make_vector(..., wrap=RecordEpisodeVideo)."
            )
        places = {"folder": os.fspath(folder), "log_dir": os.fspath(log_dir)}
        super().__init__(env, **places, format=format, training=training, fps=fps, every=every)
        if format not in ("mp4", "gif"):
            raise UsageError(f"format must be 'mp4' or 'gif', got {format!r}.")
        if format == "mp4":
            require_av()
        if getattr(env, "render_mode", "rgb_array") != "rgb_array":
            raise UsageError(
                f"RecordEpisodeVideo needs render_mode='rgb_array', got {env.render_mode!r}. Make "
                "the environment so, or use ObservationToRender or OverwriteRender."
            )
        if fps is None:
            fps = (getattr(env, "metadata", None) or {}).get("render_fps") or 30
        if not 0 < fps < np.inf:
            raise UsageError(f"fps must be a positive number, got {fps!r}.")
        self.training = _args.flag("training", training)
        self.videos: list[Path] = []
        self._folder = (Path(log_dir).expanduser() / Path(folder).expanduser()).absolute()
        self._format, self._fps, self._every = (
            format,
            float(fps),
            _args.whole_number("every", every),
        )
        self._episodes = 0
        self._stepped = False
        self._numbers: dict[str, int] = {}
        self._label = ""
        self._first: Array | None = None
        self._encoder: Mp4Encoder | GifEncoder | None = None
        self._temporary = self._folder
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._first = self._encoder = None
            raise StorageError(f"{self._folder}: cannot write a video ({error}).") from error

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._finish()
        result = self.env.reset(*args, **kwargs)
        if self._episodes % self._every == 0:
            self._label = "training" if self.training else "evaluation"
            self._first = rendered(self.env).copy()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._stepped = True
        if self._first is not None:
            self._add(rendered(self.env), self._first)
        if self._is_over(result):
            self._finish()
        return result

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self.env.close()

    def _is_over(self, result: Any) -> bool:
        if result is None:  # PettingZoo's turn-based API.
            return not self.env.agents
        terminated, truncated = result[2:4]
        if not isinstance(terminated, Mapping):
            return bool(terminated or truncated)
        if "__all__" in terminated or "__all__" in truncated:
            return bool(terminated.get("__all__") or truncated.get("__all__"))
        if hasattr(self.env, "agents"):
            return not self.env.agents
        return bool(terminated) and all(done or truncated.get(k) for k, done in terminated.items())

    def _add(self, frame: Array, first: Array) -> None:
        if frame.shape != first.shape:
            raise UsageError(
                f"The frames of one video must have one size, got {first.shape} and {frame.shape}."
            )
        with self._writing():
            if self._encoder is None:
                self._temporary = temporary_in(self._folder)
                kind = Mp4Encoder if self._format == "mp4" else GifEncoder
                self._encoder = kind(self._temporary, self._fps, first.shape)
                self._encoder.add(first)
            self._encoder.add(frame)

    def _finish(self) -> None:
        encoder, self._encoder, self._first = self._encoder, None, None
        self._episodes += self._stepped
        self._stepped = False
        if encoder is not None:
            with self._writing():
                try:
                    encoder.close()
                    self.videos.append(self._publish())
                finally:
                    self._temporary.unlink(missing_ok=True)

    def _publish(self) -> Path:
        """Move the video to the next free number. Other recorders may share the folder."""
        label = self._label
        if label not in self._numbers:
            taken = (re.match(rf"{label}-(\d+)\.", name) for name in os.listdir(self._folder))
            self._numbers[label] = max((int(match[1]) for match in taken if match), default=-1) + 1
        for number in itertools.count(self._numbers[label]):
            path = self._folder / f"{label}-{number:06d}.{self._format}"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        self._temporary.replace(path)
        self._numbers[label] = number + 1
        return path


class _GymnasiumVideo(RecordEpisodeVideo, gymnasium.Wrapper):
    _wraps = gymnasium.Env

    def __getattr__(self, name: str) -> Any:
        # RLlib's multi-agent environments are Gymnasium environments with these besides.
        if name in ("agents", "possible_agents", "observation_spaces", "action_spaces"):
            return getattr(self.env, name)
        raise AttributeError(f"RecordEpisodeVideo has no attribute {name!r}")


class _Proxy:
    """Stands in for an environment of any class by passing on its attributes."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _MultiAgentVideo(RecordEpisodeVideo, _Proxy):
    _wraps = object
