"""Which formats exist, and which file is which. Their modules are imported when used."""

import importlib
from typing import NamedTuple

from collector.errors import UsageError
from collector.formats.base import UNCOMPRESSED, Container


class Format(NamedTuple):
    """`suffixes[0]` is written, and `codecs` maps `compression=` to a codec, default first."""

    name: str
    suffixes: tuple[str, ...]
    codecs: dict[str, str]
    many_episodes: bool

    @property
    def container(self) -> Container:
        module = "parquet.builder" if self.name == "parquet" else self.name
        container: Container = importlib.import_module(f"collector.formats.{module}").FORMAT
        return container

    def codec(self, compression: str | None) -> str:
        if compression is None:
            return next(iter(self.codecs.values()))
        if compression == UNCOMPRESSED:
            return UNCOMPRESSED
        if not isinstance(compression, str) or compression not in self.codecs:
            raise UsageError(
                f"compression for {self.name} must be {' or '.join(map(repr, self.codecs))}, or "
                f"{UNCOMPRESSED!r}, got "
                f"{compression!r}. zstd needs hdf5 or parquet, and lz4 needs parquet."
            )
        return self.codecs[compression]


FORMATS = {
    "npz": Format("npz", (".npz",), {"deflate": "deflate", "gzip": "deflate"}, False),
    "hdf5": Format(
        "hdf5", (".h5", ".hdf5"), {"gzip": "zlib", "deflate": "zlib", "zstd": "zstd"}, True
    ),
    "parquet": Format("parquet", (".parquet",), {"zstd": "zstd", "lz4": "lz4"}, True),
}
_BY_SUFFIX = {suffix[1:]: format for format in FORMATS.values() for suffix in format.suffixes}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, got {name!r}.")
    return FORMATS[name]


def format_of(file_name: str) -> Format | None:
    """The format that a file's name claims; None for hidden and other stray files."""
    stem, _, suffix = file_name.rpartition(".")
    return _BY_SUFFIX.get(suffix.lower()) if stem and stem[0] != "." else None
