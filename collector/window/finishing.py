"""What happens to a batch once it is read: it is sent to its device, and transformed there."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args, _batch_facts
from collector.devices.device import Device
from collector.devices.libraries import NUMPY, library_of
from collector.errors import UsageError
from collector.read.fetch import Times

Transform = Callable[..., Any]


class Transforms:
    """Applies one callable or a list of them. Those with an `rng` parameter share a generator."""

    def __init__(
        self, transform: Transform | Sequence[Transform] | None, keeps_facts: bool = False
    ) -> None:
        """With `keeps_facts`, the result can be given to other transforms."""
        self._keeps_facts = keeps_facts
        listed: Sequence[Any] = transform if isinstance(transform, list | tuple) else [transform]
        steps = [step for step in listed if step is not None]
        for step in steps:
            if not callable(step) or isinstance(step, type) and "__call__" in vars(step):
                raise UsageError(
                    f"transform must be a function from batch to batch or a list of them, got "
                    f"{step!r}. For a class, pass an instance."
                )
        self._steps = [(step, _args.has_parameter(step, "rng")) for step in steps]
        self._random = any(takes_rng for _, takes_rng in self._steps)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def __call__(self, batch: Any, seed: Sequence[int] | None) -> Any:
        if not self._steps:
            return batch
        rng = np.random.default_rng(seed) if self._random else None
        batch, facts = _batch_facts.separated(batch)
        token = _batch_facts.CURRENT.set(facts)
        try:
            for step, takes_rng in self._steps:
                batch = step(batch, rng=rng) if takes_rng else step(batch)
                if batch is None:
                    raise UsageError(f"The transform {step!r} returned None. Return the batch.")
        except StopIteration as error:  # It would pass for the end of an epoch.
            raise UsageError(f"The transform {step!r} raised StopIteration.") from error
        finally:
            _batch_facts.CURRENT.reset(token)
        return _batch_facts.hidden_again(batch, facts) if self._keeps_facts else batch


class Finishing:
    """The transforms of a loader and its device. It is false if there is neither."""

    def __init__(self, transforms: Transforms, device: Device | None, times: Times) -> None:
        self._transforms, self._device, self._times = transforms, device, times

    def __bool__(self) -> bool:
        return bool(self._transforms or self._device)

    def __call__(self, batch: Any, seed: Sequence[int]) -> Any:
        """On return, the result has its values and the host's arrays are not read again."""
        if (device := self._device) is None:
            return self._transformed(batch, seed)
        with device.working():
            began = time.perf_counter()
            sent = dict(batch)
            try:
                for name, values in batch.items():
                    if not _stays_on_host(name, values):
                        sent[name] = device.put(name, values)
            finally:
                device.wait(_device_arrays(sent))
            self._times.add_copying(time.perf_counter() - began)
            return self._transformed(sent, seed) if self._transforms else sent

    def _transformed(self, batch: Any, seed: Sequence[int]) -> Any:
        began = time.perf_counter()
        batch = self._transforms(batch, seed)
        if self._device is not None:
            self._device.wait(_device_arrays(batch))
        self._times.add_transforming(time.perf_counter() - began)
        return batch

    def hand_over(self, batch: Any) -> None:
        if self._device is not None:
            self._device.hand_over(_device_arrays(batch))


def _stays_on_host(name: str, values: Any) -> bool:
    is_text = isinstance(values, np.ndarray) and values.dtype.kind not in "biufc"
    return is_text or _batch_facts.is_hidden(name)


def _device_arrays(value: Any) -> list[Any]:
    """Those in a batch, which a transform may have nested in any way."""
    if library_of(value) is not NUMPY:
        return [value]
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [array for item in items for array in _device_arrays(item)]
    return []
