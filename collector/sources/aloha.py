"""The episodes of ALOHA and ACT: one HDF5 file each, with raw or JPEG cameras."""

from collector.errors import ConversionError
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.images import reformatted
from collector.formats.containers.lazy import LazyColumn, length, mapped, packets_of, with_packets
from collector.formats.containers.path import SourcePath
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source, metadata_of
from collector.sources.table.source import passed_over

_REORDERED = (
    "ALOHA hands RGB frames to OpenCV's JPEG encoder, which takes them for BGR. Red and blue were "
    "swapped back, as in ACT's loader."
)


class EpisodeFiles(Source):
    def __init__(self, location: SourcePath, options: Options) -> None:
        super().__init__(location, "aloha", SHIFTS["from"])
        self._files = [location]
        if location.is_folder():
            self._files = [f for f in location.files() if f.suffix in (".hdf5", ".h5", ".hdf")]
            if not self._files:
                raise ConversionError(f"{location} holds no HDF5 file.")
            self.notes += passed_over(location, self._files)
        self.count = len(self._files)

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        for position in self._positions(start, stop):
            file = self._files[position]
            with hdf5.open_file(file) as root:
                with file.reading():
                    attributes = dict(root.attrs)
                    by_opencv = bool(attributes.pop("compress", False)) or "compress_len" in root
                arrays = hdf5.arrays_of(file, root)
                cameras = hdf5.decode_cameras(file, root, arrays)
                notes = arrays.notes()
                for name in cameras if by_opencv else ():
                    arrays.columns[name] = _in_rgb(arrays.columns[name], notes)
                metadata = {"file": file.name, **metadata_of(attributes, notes)}
                columns = align(_steps(file, arrays, notes), "from", str(file), notes)
                # Decoders of JPEG differ in their last bit, and an id must not.
                unhashed = frozenset(name.removeprefix("observations/") for name in cameras)
                yield Episode(
                    columns, position, str(file), notes=notes, metadata=metadata, unhashed=unhashed
                )


def _in_rgb(frames: LazyColumn, notes: list[str]) -> LazyColumn:
    if frames.shape[3:] != (3,):
        return frames
    notes.append(_REORDERED)
    packets = reformatted(packets_of(frames), lambda format: format._replace(bgr=True))
    return with_packets(mapped(frames, lambda rows: rows[..., ::-1].copy()), packets)


def _steps(file: SourcePath, arrays: NamedArrays, notes: list[str]) -> Steps:
    steps = Steps(arrays.pop_observations("observations", file), arrays.pop_actions("action", file))
    steps.reward = arrays.columns.pop("reward", None)
    rows, uneven = length(next(iter(steps.actions.values()))), [*arrays.scalars]
    for name, column in arrays.columns.items():
        if length(column) == rows:  # Mobile ALOHA's base_action moves with the arms' action.
            (steps.actions if "action" in name else steps.infos)[f"info/{name}"] = column
        else:
            uneven.append(name)
    notes += left_out(uneven, "not one value a step")
    return steps


def _detect(probe: Probe) -> bool:
    if probe.file is None or probe.container != "hdf5" or {"action", "observations"} - probe.names:
        return False
    with hdf5.open_file(probe.file) as root, probe.file.reading():
        return "observations/qpos" in root


IMPORTERS = (Importer("aloha", _detect, EpisodeFiles, ("act",), table_like=True),)
