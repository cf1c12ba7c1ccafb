"""Noticing that a file was replaced under its name, as other libraries' tools do."""

from collector.errors import NotFoundError


class Versions:
    """What each file was when it was first seen. A folder and its children share one."""

    def __init__(self) -> None:
        self.seen: dict[str, str] = {}
        #: Whether some file has been found to be another since.
        self.changed = False

    def check(self, where: str, version: str | None) -> None:
        """Call it after a read, so that what was read is known to be of the first version."""
        if version is not None and self.seen.setdefault(where, version) != version:
            self.changed = True
            raise NotFoundError(
                f"{where} was replaced after its dataset was opened, and may no longer go with the "
                f"other files. Call refresh() on the Dataset, or start again."
            )
