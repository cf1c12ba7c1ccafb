"""LeRobot datasets, versions 2 and 3, with their videos."""

from collector.sources.importer import Importer, InPlace, Probe
from collector.sources.lerobot.in_place import scan
from collector.sources.lerobot.meta import SIGNS
from collector.sources.lerobot.source import LeRobot


def _detect(probe: Probe) -> bool:
    return probe.is_folder and any((probe.path / sign).is_file() for sign in SIGNS)


_IN_PLACE = InPlace("LeRobot", SIGNS, scan)
IMPORTERS = (
    Importer("lerobot", _detect, LeRobot, ("lerobot_v2", "lerobot_v3"), in_place=_IN_PLACE),
)
