"""LeRobot datasets, versions 2 and 3, with their videos."""

from collector.sources.importer import Importer, Probe
from collector.sources.lerobot.in_place import scan
from collector.sources.lerobot.meta import SIGNS
from collector.sources.lerobot.source import LeRobot


def _detect(probe: Probe) -> bool:
    return probe.is_folder and any((probe.path / sign).is_file() for sign in SIGNS)


IMPORTERS = (Importer("lerobot", _detect, LeRobot, in_place=scan),)
