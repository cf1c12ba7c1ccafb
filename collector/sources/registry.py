"""The importers, in the order in which they are asked whether a source is theirs."""

import functools
import re
from collections.abc import Sequence
from importlib import import_module, metadata

from collector.errors import UsageError
from collector.sources.importer import Importer

ENTRY_POINT = "collector.importers"
#: Modules of `sources`, each with a tuple `IMPORTERS`. `table` reads what is left.
_BUILT_IN = (
    *("lerobot", "minari", "diffusion_policy", "tfds"),
    *("dreamer_v3", "robomimic", "stable_worldmodel", "d3rlpy", "d4rl"),
    *("imitation", "stable_baselines", "maniskill", "aloha"),
    *("bags.source", "videos.source", "table.source"),
)


@functools.cache
def importers(native: tuple[Importer, ...] = ()) -> tuple[Importer, ...]:
    """Those of other packages come first, so that they can claim files that ours would read.

    `native` are the importers of our own formats, which need a `Dataset` and so live above.
    """
    modules = [import_module(f"collector.sources.{name}") for name in _BUILT_IN]
    *formats, bag, videos, table = (importer for m in modules for importer in m.IMPORTERS)
    ours = (*formats, *native, bag, videos, table)
    found: dict[str, Importer] = {}
    for importer in (*added_importers(), *ours):
        if found.setdefault(_folded(importer.name), importer) is not importer:
            raise UsageError(
                f"Two importers are named {importer.name!r}. Uninstall the package that adds one "
                f"through the entry point {ENTRY_POINT!r}."
            )
    return tuple(found.values())


def added_importers() -> list[Importer]:
    """Those of other packages."""
    points = sorted(metadata.entry_points(group=ENTRY_POINT), key=lambda point: point.name)
    return list(map(_load, points))


def importer_named(name: str, among: Sequence[Importer]) -> Importer:
    """The importer that `--from` means: case, `-` and `_` do not matter."""
    for importer in among:
        if _folded(name) in map(_folded, (importer.name, *importer.aliases)):
            return importer
    known = ", ".join(importer.name for importer in among)
    raise UsageError(f"Cannot read {name!r}. The formats are: {known}.")


def _folded(name: str) -> str:
    return re.sub(r"[-_ ]", "", str(name).lower())


def _load(point: metadata.EntryPoint) -> Importer:
    where = f"The entry point {point.name} = {point.value} in {ENTRY_POINT!r}"
    try:
        importer = point.load()
    except Exception as error:
        raise UsageError(f"{where} raised {error!r}. Repair or uninstall its package.") from error
    if not isinstance(importer, Importer):
        raise UsageError(f"{where} must be a collector.importers.Importer, got {importer!r}.")
    return importer
