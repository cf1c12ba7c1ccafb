"""The errors and the warning that the library raises. Each is also the natural built-in."""


class CollectorError(Exception):
    """The base of every error that this library raises."""


class UsageError(CollectorError, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class OutOfRangeError(UsageError, IndexError):
    """An episode or a row that was asked for by number does not exist."""


class SchemaError(CollectorError, ValueError):
    """A value, column or space does not fit the dataset's schema."""


class CorruptShardError(CollectorError, ValueError):
    """A file is damaged, was rewritten by another tool, or is not a shard."""

    def __init__(self, *args: object, path: str | None = None) -> None:
        super().__init__(*args)
        #: The file, where the error concerns exactly one.
        self.path = path


class VersionError(CollectorError, ValueError):
    """A shard has a newer format version than this release reads."""


class ConversionError(CollectorError, ValueError):
    """A source cannot be converted as asked, or a conversion has not finished."""


class StorageError(CollectorError, OSError):
    """The disk or the object store refused an operation."""


class NotFoundError(StorageError, FileNotFoundError):
    """A folder, shard or episode is not there, or is no longer there."""


class TimedOutError(CollectorError, TimeoutError):
    """Waiting for episodes took longer than allowed."""


class WorkerError(CollectorError, RuntimeError):
    """A worker thread, process or actor failed or died."""


class MissingDependencyError(CollectorError, ImportError):
    """An optional package or system library is needed and not installed."""


class CollectorWarning(UserWarning):
    """Something was skipped or is not being recorded."""
