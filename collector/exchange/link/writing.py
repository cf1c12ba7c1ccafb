"""link: make a folder on which LeRobot trains from a view of ours."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from collector._types import PathOrUrl, Progress, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.saved import save_view
from collector.errors import UsageError
from collector.exchange import cards
from collector.exchange.convert import export_schema, report_of
from collector.exchange.job import Conversion
from collector.exchange.link import pointer
from collector.exchange.link.exporter import LinkExporter
from collector.exchange.native import Native
from collector.exchange.report import ConversionReport
from collector.exchange.selection import Selection
from collector.index.additions.files import write_object
from collector.index.listing import Sources
from collector.storage.local import LocalFolder
from collector.storage.locate import locate


def link(
    source: Dataset | Sources,
    target: PathOrUrl,
    *,
    fps: float | None = None,
    task: str | None = None,
    flatten: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> ConversionReport:
    """Write what `lerobot-train` needs to train on `source` in place. No row is copied.

    Its items are those of `convert(source, ..., "lerobot")`. The link keeps the episodes, ranges
    and tasks of this moment. Call it again to replace the link.

    Args:
        source: Any view, or whatever opens a Dataset.
        target: A folder on a disk that is empty, missing, or a link.
        fps, task, flatten: As for an export.
        progress: Called with the number of episodes done, and their total.
    """
    root = _checked_target(target)
    if not isinstance(data := source, Dataset):
        data = Dataset(source, storage_options=storage_options, mixed_fps=fps is not None)
    view, native, selection = view_of(data), Native(data), Selection()
    if view.live:
        raise UsageError("A link cannot point to a writer's rows. Flush, and link its folder.")
    given = {"fps": fps, "task": task, "flatten": flatten or None}
    options = {key: value for key, value in given.items() if value is not None}
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        draft = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".link-", dir=root)))
        job = Conversion([native], selection, progress, stack, to_shards=False)
        card = cards.agreed([native], job.column_names, selection, None, True).card
        layout, folder = export_schema(job, native, selection, card), LocalFolder(str(draft))
        exporter = LinkExporter("lerobot", folder, layout, False, options)
        with exporter:
            for episode in job.episodes(0, {}, identify=True):
                exporter.write(episode)
        meta = folder.child("meta")
        save_view(view, meta, pointer.VIEW, None)
        write_object(meta, pointer.FILE, pointer.described(view, root) | exporter.frames())
        if (root / "meta").exists():
            shutil.move(root / "meta", draft / "earlier")
        os.rename(draft / "meta", root / "meta")
    notes = [note for note in exporter.notes if not note.startswith("Copied into videos")]
    notes.append(
        f"Train with: lerobot-train --dataset.repo_id=local/link --dataset.root={root} "
        "--dataset.discover_packages_path=collector.integrations.lerobot"
    )
    return report_of([native], job.tallies, str(root), "lerobot link", notes, False)


def _checked_target(target: PathOrUrl) -> Path:
    if not isinstance(folder := locate(target), LocalFolder):
        raise UsageError(
            f"A link must be on a disk, where LeRobot reads it, but got {folder.path}. Its source "
            f"may be anywhere."
        )
    root = Path(folder.path)
    held = [name for name in folder.names_if_any() if not name.startswith(".link-")]
    if held and not (root / "meta" / pointer.FILE).is_file():
        raise UsageError(f"{root} is neither empty nor a link. Choose another folder.")
    return root
