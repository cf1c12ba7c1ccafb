"""The files that mark a conversion or a pruning of a folder as not finished."""

from collections.abc import Collection, Mapping
from typing import Any

import orjson

from collector._types import JsonObject
from collector.errors import ConversionError, CorruptShardError, NotFoundError
from collector.storage.folder import Folder

MARKER = "UNFINISHED-CONVERSION.json"
#: Lists episodes that are being deleted from several shards. Readers leave them out.
PRUNING = "UNFINISHED-PRUNING.json"


def write_marker(folder: Folder, job: Mapping[str, Any]) -> None:
    """`job` says what is being converted. With `"append": true` the folder still opens."""
    folder.publish(MARKER, orjson.dumps(job, option=orjson.OPT_INDENT_2))


def read_marker(folder: Folder) -> JsonObject | None:
    """None if there is no marker; an empty dict if it cannot be read."""
    try:
        job = orjson.loads(folder.read_all(MARKER))
    except NotFoundError:
        return None
    except orjson.JSONDecodeError:
        return {}
    return job if isinstance(job, dict) else {}


def unfinished(folder: Folder) -> ConversionError:
    return ConversionError(
        f"{folder.path} is the output of a conversion that has not finished. Run the same "
        f"`collector convert` again to resume it, or delete {MARKER} there to use it as it is."
    )


def write_pruning(folder: Folder, ids: Collection[str]) -> None:
    folder.publish(PRUNING, orjson.dumps({"ids": sorted(ids)}))


def read_pruning(folder: Folder) -> frozenset[str]:
    try:
        return frozenset(orjson.loads(folder.read_all(PRUNING))["ids"])
    except (ValueError, LookupError, TypeError) as error:
        raise CorruptShardError(
            f"{folder.where(PRUNING)} is no list of episode ids. Delete it, and prune again."
        ) from error
