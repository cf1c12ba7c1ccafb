"""A place that batches are sent to: a PyTorch device, or a JAX device or sharding."""

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array, Integers
from collector.devices.libraries import Jax, Torch
from collector.errors import SchemaError, UsageError
from collector.schema.columns import Column


class Device(ABC):
    """Any thread may use it, within `working`."""

    #: Whether its arrays lie in the host's own memory.
    is_host: bool
    #: Locks pages for quick copies, as `storage.mapping.PageLock` does. None where that is no use.
    page_lock: Callable[[int, int], Callable[[], object]] | None = None

    def working(self) -> contextlib.AbstractContextManager[object]:
        """Within this, work goes to a stream of its own, and so does not wait for the trainer's."""
        return contextlib.nullcontext()

    @abstractmethod
    def put(self, name: str, values: Any) -> Any:
        """Begin to copy numbers there. They must stay as they are until `wait` has returned."""

    @abstractmethod
    def wait(self, arrays: list[Any]) -> None:
        """Return once these arrays, which were made within `working`, have their values."""

    def hand_over(self, arrays: list[Any]) -> None:  # noqa: B027
        """Called on the trainer's thread, before it uses these arrays."""

    @abstractmethod
    def zeros(self, column: Column, rows: int) -> Any:
        """An array that stays there, for `written` and `gathered`."""

    @abstractmethod
    def written(self, name: str, array: Any, rows: Integers, values: Array) -> Any:
        """Return `array` with these values in these rows. `array` may no longer be used."""

    @abstractmethod
    def gathered(self, arrays: list[Any], rows: Integers) -> list[Any]:
        """These rows of each array."""


class _TorchDevice(Device):
    def __init__(self, device: Any) -> None:
        self._torch = torch = require("torch", purpose=f"device={device!r}")
        self._library, self._stream = Torch(), None
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise UsageError(
                f"PyTorch cannot use device={device!r}: {str(error).splitlines()[0]} Give one that "
                f'it has, such as "cuda" or "cpu", or a device or sharding of JAX.'
            ) from None
        self.is_host = self._device.type == "cpu"
        if self._device.type == "cuda":
            self._stream, self.page_lock = torch.cuda.Stream(self._device), self._lock_pages
            # A transform may use tensors that are still being computed.
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def _lock_pages(self, address: int, size: int) -> Callable[[], object]:
        runtime = self._torch.cuda.cudart()
        with self._torch.cuda.device(self._device):
            if int(runtime.cudaHostRegister(address, size, 0)):
                raise MemoryError(f"CUDA cannot lock {size:,} bytes for a batch.")
        return functools.partial(runtime.cudaHostUnregister, address)

    def working(self) -> contextlib.AbstractContextManager[object]:
        return self._torch.cuda.stream(self._stream) if self._stream else super().working()

    def put(self, name: str, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        try:
            tensor = self._library.tensor(values)
            return tensor.to(self._device, non_blocking=self._stream is not None)
        except TypeError as error:
            raise SchemaError(
                f"{name!r} is {values.dtype}, which {self._device} cannot hold ({error}). Give it "
                f"another dtype with Dataset(dtypes=), or leave it out with columns=."
            ) from None

    def wait(self, arrays: list[Any]) -> None:
        if self._stream is not None:
            self._stream.record_event(self._torch.cuda.Event(blocking=True)).synchronize()

    def hand_over(self, arrays: list[Any]) -> None:
        """Their memory must not serve a later batch while the trainer's stream still reads it."""
        if self._stream is not None:
            stream = self._torch.cuda.current_stream(self._device)
            for array in arrays:
                if getattr(array, "device", None) == self._device:
                    array.record_stream(stream)

    def zeros(self, column: Column, rows: int) -> Any:
        dtype = getattr(self._torch, column.dtype.name)
        return self._torch.zeros((rows, *column.shape), dtype=dtype, device=self._device)

    def written(self, name: str, array: Any, rows: Integers, values: Array) -> Any:
        signed = self._library.signed
        signed(array)[self.put("rows", rows)] = signed(self.put(name, values))
        return array

    def gathered(self, arrays: list[Any], rows: Integers) -> list[Any]:
        there, signed = self.put("rows", rows.ravel()), self._library.signed
        return [
            signed(a).index_select(0, there).view(a.dtype).reshape(rows.shape + a.shape[1:])
            for a in arrays
        ]


class _JaxDevice(Device):
    """JAX copies through page-locked memory and on a stream of its own by itself."""

    def __init__(self, device: Any) -> None:
        self._library = Jax()
        self._jax = jax = self._library.jax
        self._device = self._everywhere = device
        if isinstance(device, jax.sharding.NamedSharding):
            self._everywhere = jax.sharding.NamedSharding(device.mesh, jax.sharding.PartitionSpec())
        self.is_host = False  # A forked child cannot use JAX, even on the CPU.
        self._write = jax.jit(lambda array, rows, new: array.at[rows].set(new), donate_argnums=0)
        self._gather = jax.jit(lambda arrays, rows: [array[rows] for array in arrays])

    def put(self, name: str, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            values = self._library.narrowed(name, values)
        try:
            return self._jax.device_put(values, self._device)
        except ValueError as error:
            raise UsageError(
                f"{name!r}, of shape {values.shape}, cannot take the sharding of device=: {error} "
                f"Choose a batch_size that the devices divide, and Epoch(drop_last=True)."
            ) from None

    def wait(self, arrays: list[Any]) -> None:
        self._jax.block_until_ready(arrays)

    def zeros(self, column: Column, rows: int) -> Any:
        dtype = self._jax.dtypes.canonicalize_dtype(column.dtype)
        return self._jax.numpy.zeros((rows, *column.shape), dtype, device=self._everywhere)

    def written(self, name: str, array: Any, rows: Integers, values: Array) -> Any:
        # JAX compiles for each shape, so the last row is repeated up to a power of two.
        padded = np.minimum(np.arange(1 << (len(rows) - 1).bit_length()), len(rows) - 1)
        return self._write(array, rows[padded], self._library.narrowed(name, values)[padded])

    def gathered(self, arrays: list[Any], rows: Integers) -> list[Any]:
        return list(self._gather(arrays, rows))


def device_named(device: Any) -> Device:
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(device, jax.Device | jax.sharding.Sharding):
        return _JaxDevice(device)
    return _TorchDevice(device)
