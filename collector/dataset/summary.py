"""Summaries of a dataset, made from its manifests alone."""

import contextlib
import html
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import orjson

from collector._args import counted
from collector._types import Array, Json, JsonObject
from collector.errors import CollectorWarning
from collector.formats.frames.codec import LOSSLESS
from collector.formats.frames.packets import mean_psnr
from collector.formats.shard import Shard
from collector.index.index import Index
from collector.schema.records import Part, ending_name
from collector.schema.values import spell

if TYPE_CHECKING:
    import pyarrow

_MOST_TAG_COLUMNS = 1000


def ending(part: Part) -> str:
    """How an episode ended, in a word or two. A termination outranks a time limit."""
    return ending_name(part.last, part.terminated, part.truncated)


def summarize(index: Index) -> JsonObject:
    """Return counts, returns, lengths, endings and sizes as strict JSON.

    Sizes are those of the shards that hold the episodes, whole.
    """
    shards = index.shards()
    environments = dict.fromkeys(filter(None, index.field("environment")))
    labels = ((e.recipe or {}).get("descriptor") or (e.spec or {}).get("id") for e in environments)
    ends = index.table.finished.tolist(), index.field("terminated"), index.field("truncated")
    columns = {}
    for name, column in index.columns.items():
        layer = index.additions.holders.get(name)
        holding = shards if layer is None else layer.index.stored.shards
        size = sum(shard.stored_bytes(name) for shard in holding)
        decoded = sum(shard.rows for shard in holding) * column.row_bytes
        columns[name] = {
            "dtype": column.dtype_name,
            "shape": list(column.shape),
            "optional": column.optional,
            "bytes": size,
            "ratio": decoded / size if size and decoded else None,
            **_encoding(name, holding),
            **({} if layer is None else {"layer": layer.name}),
        }
    returns = index.field("total_reward").astype(float)
    if odd := int(np.count_nonzero(~np.isfinite(returns))):
        first = index.part(int(np.isfinite(returns).argmin())).id
        warnings.warn(
            f"The return is NaN or infinite in {counted(odd, 'episode')}, such as {first}, and so "
            f"are the figures on returns. Leave them out with filter(), or prune them.",
            CollectorWarning,
            stacklevel=2,
        )
    return {
        "episodes": len(index),
        "steps": index.steps,
        "shards": len(shards),
        "bytes": sum(map(_size, shards)),
        "formats": sorted({shard.format.name for shard in shards}),
        "versions": sorted({shard.version for shard in shards}),
        "environments": list(dict.fromkeys(str(label) for label in labels if label)),
        "return": _spread(returns),
        "length": _spread(index.rows - 1),
        "endings": dict(Counter(map(ending_name, *ends)).most_common()),
        "columns": columns,
        **({"tags": tags} if (tags := _tag_counts(index)) else {}),
    }


def _tag_counts(index: Index) -> dict[str, dict[str, int]]:
    """By key and by value as JSON, the number of these episodes with that tag."""
    tags, counts = index.additions.tags, dict[str, Counter[str]]()
    for position, changes in zip(index.find(tags).tolist(), tags.values(), strict=True):
        for key, value in changes.items() if position >= 0 else ():
            if value is not None:
                counts.setdefault(key, Counter())[orjson.dumps(value).decode()] += 1
    return {key: dict(counter.most_common()) for key, counter in sorted(counts.items())}


def _size(shard: Shard) -> int:
    """A shard that is no file of its own has the size 0."""
    return shard.size or sum(shard.stored_bytes(column.name) for column in shard.columns)


def _encoding(name: str, shards: Sequence[Shard]) -> JsonObject:
    """A column's codecs and PSNR, if any shard holds it as encoded frames."""
    readers = [(shard.frames(name), shard.rows) for shard in shards]
    if not any(reader for reader, _ in readers):
        return {}
    codecs = sorted({reader.format.codec if reader else LOSSLESS for reader, _ in readers})
    psnr = mean_psnr((reader.measured_psnr, rows) for reader, rows in readers if reader)
    return {"codec": ", ".join(codecs), "psnr": psnr}


def _spread(values: Array) -> JsonObject | None:
    if not len(values):
        return None
    measures = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    with np.errstate(all="ignore"):
        return {name: spell(measure(values).item()) for name, measure in measures.items()}  # type: ignore[operator]


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def as_tables(summary: JsonObject) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """A summary as text cells: facts by label, and the columns under a header row."""
    facts: list[tuple[str, ...]] = [(key, f"{summary[key]:,}") for key in ("episodes", "steps")]
    if not summary["episodes"]:
        return facts, []
    kinds = f"{', '.join(summary['formats'])}; version {', '.join(map(str, summary['versions']))}"
    per_step = human_bytes(summary["bytes"] / max(1, summary["steps"]))
    facts.append(("shards", f"{summary['shards']:,} ({kinds})"))
    if summary["bytes"]:  # Most other libraries' formats do not say what an episode takes.
        facts.append(("size", f"{human_bytes(summary['bytes'])} ({per_step} a step)"))
    if summary["environments"]:
        facts.append(("environment", ", ".join(summary["environments"])))
    for key in ("return", "length"):
        facts.append((key, "  ".join(f"{k} {float(v):.6g}" for k, v in summary[key].items())))
    facts.append(("endings", ", ".join(f"{n:,} {kind}" for kind, n in summary["endings"].items())))
    for key, counts in summary.get("tags", {}).items():
        listed = [f"{count:,} {_line(value)}" for value, count in counts.items()]
        facts.append((f"tag {_line(key)}", ", ".join(listed[:5]) + ", ..." * (len(listed) > 5)))
    facts += [(key, ", ".join(summary[key])) for key in ("layers", "views") if summary.get(key)]
    for key, value in summary.get("card", {}).items():
        facts.append(
            (_line(key), _line(value if isinstance(value, str) else orjson.dumps(value).decode()))
        )
    columns: list[tuple[str, ...]] = [("column", "dtype", "shape", "size", "compression")]
    for name, column in summary["columns"].items():
        label = f"{name} (optional)" if column["optional"] else name
        label += f" (layer {column['layer']})" if "layer" in column else ""
        ratio = f"{column['ratio']:.1f}x" if column["ratio"] else "-"
        if "codec" in column:
            psnr = "" if column["psnr"] is None else f", PSNR {column['psnr']:.1f} dB"
            ratio += f" ({column['codec']}{psnr})"
        shape, size = str(tuple(column["shape"])), human_bytes(column["bytes"])
        size = size if summary["bytes"] else "-"
        columns.append((label, column["dtype"], shape, size, ratio))
    return facts, columns


def _line(text: str) -> str:
    """Short, and with nothing that a terminal would take for a command."""
    text = " ".join("".join(sign if sign.isprintable() else " " for sign in text[:200]).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


def as_html(title: str, summary: JsonObject) -> str:
    def row(cells: tuple[str, ...], heads: int) -> str:
        tags = ["th" if index < heads else "td" for index in range(len(cells))]
        items = zip(tags, map(html.escape, cells), strict=True)
        return (
            "<tr>" + "".join(f'<{t} style="text-align:left">{c}</{t}>' for t, c in items) + "</tr>"
        )

    facts, columns = as_tables(summary)
    top = "".join(row(cells, 1) for cells in facts)
    bottom = "".join(row(cells, 0 if index else len(cells)) for index, cells in enumerate(columns))
    return f"<div><b>{html.escape(title)}</b><table>{top}</table><table>{bottom}</table></div>"


def episode_table(index: Index) -> "pyarrow.Table":
    import pyarrow as pa

    parts = list(index.parts())
    seeds = [part.seed for part in parts]
    known = [seed for seed in seeds if seed is not None]
    low, high = min(known, default=0), max(known, default=0)
    if low >= -(2**63) and high < 2**63:
        seed_column = pa.array(seeds, pa.int64())
    elif low >= 0 and high < 2**64:
        seed_column = pa.array(seeds, pa.uint64())
    else:
        seed_column = pa.array([None if seed is None else str(seed) for seed in seeds], pa.string())
    columns = {
        "id": pa.array([part.id for part in parts], pa.string()),
        "steps": pa.array(index.rows - 1, pa.int64()),
        "total_reward": pa.array([part.total_reward for part in parts], pa.float64()),
        "terminated": pa.array([part.terminated for part in parts], pa.bool_()),
        "truncated": pa.array([part.truncated for part in parts], pa.bool_()),
        "seed": seed_column,
        "created": pa.array([part.created for part in parts], pa.timestamp("us", "UTC")),
        "group": pa.array([part.group for part in parts], pa.string()),
        "metadata": pa.array([orjson.dumps(part.metadata) for part in parts], pa.string()),
    }
    keys = list(dict.fromkeys(key for part in parts for key in part.metadata))
    for key in keys[:_MOST_TAG_COLUMNS]:
        name = f"metadata/{key}" if key in columns or key.startswith("metadata/") else key
        columns[name] = _tag_column([part.metadata.get(key) for part in parts])
    return pa.table(columns)


def _tag_column(values: list[Json]) -> "pyarrow.Array":
    """Values that have no one type without loss come as JSON text."""
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        is_mixed = {bool, int} <= set(map(type, values)) or {bool, float} <= set(map(type, values))
        if not is_mixed and array.to_pylist() == values:
            return array
    texts = [None if value is None else orjson.dumps(value).decode() for value in values]
    return pa.array(texts, pa.string())
