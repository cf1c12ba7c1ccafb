"""Writers of other libraries' formats."""

import importlib
from typing import Any

from collector.errors import UsageError
from collector.exchange.export.base import Exporter, ExportSchema
from collector.storage.folder import Folder

__all__ = ["APPENDABLE", "FORMATS", "Exporter", "ExportSchema", "open_exporter"]

_CLASSES = {
    "planet": ("dreamer", "PlanetExporter"),
    "dreamer": ("dreamer", "DreamerExporter"),
    "dreamerv3": ("dreamerv3", "ChunkExporter"),
    "minari": ("minari", "MinariExporter"),
    "d4rl": ("d4rl", "D4rlExporter"),
    "lerobot": ("lerobot", "LeRobotExporter"),
}
FORMATS = tuple(_CLASSES)
#: The formats whose folders can take more episodes later.
APPENDABLE = ("planet", "dreamer")


def open_exporter(
    format: str,
    folder: Folder,
    layout: ExportSchema | None = None,
    *,
    dry_run: bool = False,
    **options: Any,
) -> Exporter:
    """Return the exporter of `format`, without touching `folder`. Options of None are ignored."""
    if format not in FORMATS:
        raise UsageError(f"Cannot export to {format!r}. Choose one of {', '.join(FORMATS)}.")
    module, name = _CLASSES[format]
    kind: type[Exporter] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    options = {key: value for key, value in options.items() if value is not None}
    for key in sorted(options.keys() - set(kind.takes)):
        raise UsageError(
            f"The {format} format has no option {key!r}; it takes "
            f"{', '.join(kind.takes) or 'none'}. Leave the option out."
        )
    return kind(format, folder, layout or ExportSchema(), dry_run, options)
