"""What the formats of plain npz files share."""

import io
import zipfile
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import IO

import numpy as np

from collector._types import Array
from collector.exchange.export.base import Exporter, has_final_observation
from collector.formats.containers.lazy import (
    BLOCK_BYTES,
    Columns,
    LazyColumn,
    blocks,
    length,
    row_bytes,
    whole,
)
from collector.schema.columns import is_text
from collector.schema.records import EPOCH
from collector.sources.source import Episode

#: A larger file is written straight from its source, in the caller's thread.
HELD_BYTES = 32 << 20


class NpzExporter(Exporter):
    """Keeps the number of npz files that the folder should hold in `_state["files"]`."""

    def _open(self, resumed: bool) -> None:
        self._resumed, self._present = resumed, set(self._listing())
        self._state.setdefault("files", len(self._present))

    def _publish(self, name: str, columns: Columns) -> None:
        size = sum(length(column) * row_bytes(column) for column in columns.values())
        if size > HELD_BYTES:
            path = self._workspace.temporary()
            with open(path, "wb") as file:
                write_npz(file, columns)
            self._workspace.publish(path, name)
            return
        held: Columns = {key: whole(column) for key, column in columns.items()}

        def job() -> None:
            write_npz(buffer := io.BytesIO(), held)
            self._folder.publish(name, buffer.getvalue())

        self._pipeline.submit(job, size)

    def _seal(self) -> None:
        self._pipeline.drain()

    def _finish(self) -> None:
        self._seal()
        # Files that the interrupted run wrote after it last saved its progress must be ours.
        if self._resumed and len(self._listing()) > self._state["files"]:
            raise self._changed()

    def _listing(self) -> list[str]:
        return [name for name in self._workspace.names() if name.endswith(".npz")]

    def _remark_on_extras(self) -> None:
        if self._extras:
            self._remarks.append(
                f"Stored like observations, which a loader will take them for: "
                f"{', '.join(self._extras)}."
            )

    def _review_final_observation(self, episode: Episode) -> None:
        if not has_final_observation(episode):
            self._count(
                "The last observation only repeats the one before, and this format's loaders "
                "ignore has_observation"
            )


def created(episode: Episode) -> datetime:
    """When the episode was made, in UTC; the start of 1970 if its source has no dates."""
    moment = episode.created or EPOCH
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)


def write_npz(file: IO[bytes], columns: Columns) -> None:
    """Write what `np.savez_compressed` would, a block at a time."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for name, column in columns.items():
            dtype, pieces = _pieces(column)
            header = {"descr": dtype.str, "fortran_order": False, "shape": column.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for piece in pieces:
                    member.write(np.ascontiguousarray(piece, dtype).reshape(-1).view(np.uint8).data)


def _pieces(column: LazyColumn) -> tuple[np.dtype, Iterator[Array]]:
    if not is_text(column):
        return column.dtype, (block for _, block in blocks(column))
    # npy pads all text to the longest, so it is padded only a few values at a time.
    width = max(1, *(max(map(len, block.flat), default=0) for _, block in blocks(column)))
    step = max(1, BLOCK_BYTES // (4 * width))
    flat = (block.ravel() for _, block in blocks(column))
    return np.dtype(f"U{width}"), (f[i : i + step] for f in flat for i in range(0, len(f), step))
