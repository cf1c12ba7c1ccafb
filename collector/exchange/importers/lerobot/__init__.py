"""LeRobot datasets, versions 2 and 3, with their videos."""

from collector.dataset.listing import InPlace
from collector.exchange.importer import Importer, Probe
from collector.exchange.importers.lerobot.in_place import scan
from collector.exchange.importers.lerobot.meta import SIGNS
from collector.exchange.importers.lerobot.source import LeRobot


def _detect(probe: Probe) -> bool:
    return probe.is_folder and any((probe.path / sign).is_file() for sign in SIGNS)


_IN_PLACE = InPlace("LeRobot", SIGNS, scan)
IMPORTERS = (
    Importer("lerobot", _detect, LeRobot, ("lerobot_v2", "lerobot_v3"), in_place=_IN_PLACE),
)
