"""LeRobot datasets, versions 2 and 3, with their videos."""

from collector.exchange.importer import Importer, Probe
from collector.exchange.importers.lerobot.source import LeRobot


def _detect(probe: Probe) -> bool:
    return probe.is_folder and (probe.path / "meta/info.json").is_file()


IMPORTERS = (Importer("lerobot", _detect, LeRobot, ("lerobot_v2", "lerobot_v3")),)
