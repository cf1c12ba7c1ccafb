"""Copying what a GPU simulator gives to the host, without waiting for the GPU."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np


def is_on_gpu(value: Any) -> bool:
    """Whether it is a CUDA tensor, or a dict whose first value is."""
    if isinstance(value, Mapping):
        return is_on_gpu(next(iter(value.values()), None))
    return getattr(value, "is_cuda", False) is True


def outline(value: Any) -> Hashable:
    """The keys, shapes and dtypes of nested arrays."""
    if isinstance(value, Mapping):
        return tuple([(key, outline(item)) for key, item in value.items()])
    return id(type(value)), getattr(value, "shape", None), getattr(value, "dtype", None)


class HostCopy:
    """A copy of nested values as they are once the GPU has done all that is queued now.

    The copies are queued on the current stream, so the caller may overwrite the values at once.
    PyTorch puts them in page-locked memory, which it uses again.
    """

    def __init__(self, value: Any) -> None:
        self.nbytes = 0
        devices: set[Any] = set()
        self._value = self._copied(value, devices)
        cuda = sys.modules["torch"].cuda
        self._events = [
            cuda.current_stream(device).record_event(cuda.Event(blocking=True))
            for device in devices
            if device.type == "cuda"
        ]

    def _copied(self, value: Any, devices: set[Any]) -> Any:
        if hasattr(value, "is_cuda") and not isinstance(value, Mapping):
            devices.add(value.device)
            self.nbytes += value.nbytes
            return value.detach().to("cpu", non_blocking=value.is_cuda, copy=True)
        if isinstance(value, Mapping):
            return {key: self._copied(item, devices) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self._copied(item, devices) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.ndarray):
            self.nbytes += value.nbytes
            return value.copy()
        return value

    def result(self) -> Any:
        for event in self._events:
            event.synchronize()
        return self._value
