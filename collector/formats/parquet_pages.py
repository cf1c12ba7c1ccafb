"""Parquet page headers, which pyarrow writes but does not expose."""

from collections.abc import Iterator
from typing import NamedTuple

from collector.errors import CorruptShardError
from collector.formats.thrift import read_struct
from collector.storage.folder import Buffer

_DATA_PAGE, _PLAIN = 0, 0


class Page(NamedTuple):
    """`offset` and `size` are those of the compressed bytes after the header."""

    offset: int
    size: int
    decoded: int
    values: int


def data_pages(data: Buffer, start: int, stop: int) -> Iterator[Page]:
    """Yield the pages of the column chunk at `data[start:stop]`: plain version 1 data pages."""
    while start < stop:
        try:
            header, offset = read_struct(data, start)
            kind, decoded, size, details = (header[number][1] for number in (1, 2, 3, 5))
            page = Page(offset, size, decoded, details[1][1])
            sound = (kind, details[2][1]) == (_DATA_PAGE, _PLAIN)
            if not sound or min(page) < 0 or offset + page.size > min(stop, len(data)):
                raise ValueError("not a plain data page within its column")
        except (LookupError, TypeError, ValueError) as error:
            raise CorruptShardError(f"Bad Parquet page header at byte {start}: {error}") from error
        yield page
        start = offset + page.size
