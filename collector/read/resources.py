"""What a read may use."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from collector.read.batch_memory import BatchMemory
from collector.read.fetch import Times
from collector.read.helpers import Helpers, worthwhile_processes
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.pool import Pool, computing_threads

if TYPE_CHECKING:
    from collector.read.device_columns import DeviceColumns
    from collector.read.resident import ResidentColumns


class ReadResources(NamedTuple):
    """None of it changes the values that are read."""

    cache: BlockCache | None = None
    pool: Pool | None = None
    memory: BatchMemory | None = None
    resident: "ResidentColumns | None" = None
    #: They need `memory`.
    helpers: Helpers | None = None
    times: Times | None = None
    #: The columns that it keeps come as arrays of its device.
    on_device: "DeviceColumns | None" = None


@contextlib.contextmanager
def whole_machine() -> Iterator[ReadResources]:
    """For one pass over a dataset: threads, and helpers once the decoding is enough for them."""
    times = Times()
    with (
        stream_cache() as cache,
        contextlib.closing(Pool(computing_threads())) as pool,
        contextlib.closing(Helpers(worthwhile_processes(), times)) as helpers,
    ):
        yield ReadResources(cache, pool, BatchMemory(), None, helpers, times)
