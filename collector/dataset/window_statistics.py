"""Statistics of what a model gets: windows, after their transforms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collector import _args
from collector._batch_facts import BatchFacts, batch_facts
from collector._types import Array
from collector.dataset.index_view import IndexView
from collector.dataset.statistics import Accumulator, Statistics, checked_levels
from collector.errors import SchemaError, UsageError
from collector.read.resources import ReadResources, whole_machine
from collector.schema.columns import HAS_OBSERVATION, Column, is_under
from collector.window.finishing import Transform, Transforms
from collector.window.layout import Offsets, checked_layout
from collector.window.offer import Offer, WindowRules, make_offer
from collector.window.rows import RowPlan
from collector.window.windows import Draw, Numbering

_BATCH_BYTES = 2**23


def window_statistics(
    view: IndexView,
    columns: Iterable[str] | None,
    quantiles: Iterable[float],
    offsets: Offsets | None,
    transform: Transform | Sequence[Transform] | None,
) -> Statistics:
    """Over every window of `pad="edge"`, and over its real rows alone."""
    layout = checked_layout(1, "edge" if offsets else False, offsets, None, None, None)
    names, index = None if columns is None else _args.names("columns", columns), view.index
    levels, totals, relative = checked_levels(quantiles), dict[str, Accumulator](), set[str]()
    steps: Any = transform if isinstance(transform, list | tuple) else [transform]
    transforms = Transforms([*steps, lambda batch: (batch, batch_facts())])
    with whole_machine() as machine:
        resources = machine._replace(cache=view.catalog.cache, resident=view.resident)
        offer = make_offer(index, WindowRules(layout), resources, view.where)
        if not len(offer.windows):
            raise UsageError(f"No episode of {view.where} has a window of these offsets.")
        # Pictures are read only if they are measured, or if a transform turns out to need them.
        light = [n for n, c in index.columns.items() if not c.heavy or names is None or n in names]
        unread = {g for g in layout.offsets if not any(is_under(name, g) for name in light)}
        unread &= {g for g in unread if any(is_under(name, g) for name in index.columns)}
        fewer = layout._replace(
            offsets={g: o for g, o in layout.offsets.items() if g not in unread}
        )
        plan = RowPlan(fewer, [offer], [view.where], light, False, True)
        try:
            next(_batches(plan, offer, resources, transforms, most=1))
        except SchemaError:
            plan = RowPlan(layout, [offer], [view.where], None, False, True)
        for batch, facts in _batches(plan, offer, resources, transforms):
            relative |= facts.relative
            for name in names or [n for n in batch if n in index.columns]:
                if name not in batch:
                    raise SchemaError(f"The batches have no column {name!r}, only {list(batch)}.")
                if (values := _args.to_numpy(batch[name])).dtype.kind in "biuf":
                    rows = values[_real(batch, facts, name, index.columns.get(name))]
                    if name not in totals:
                        totals[name] = Accumulator(Column(name, rows.dtype, rows.shape[1:]), levels)
                    totals[name].add(rows)
    return Statistics(
        {name: replace(total.result(), relative=name in relative) for name, total in totals.items()}
    )


def _batches(
    plan: RowPlan, offer: Offer, resources: ReadResources, transforms: Transforms, most: int = 2**62
) -> Iterator[tuple[Mapping[str, Any], BatchFacts]]:
    numbering = Numbering(offer.windows.counts)
    size = min(most, max(1, _BATCH_BYTES // max(1, plan.window_bytes)))
    for start in range(0, numbering.total, size):
        episode, offset = numbering.locate(np.arange(start, min(start + size, numbering.total)))
        draw = Draw(episode, offer.windows.starts.take(episode) + offset)
        yield transforms(plan.read(offer, draw, resources), (start,))


def _real(batch: Mapping[str, Any], facts: BatchFacts, name: str, column: Column | None) -> Array:
    """Flags for the leading axes of a batch's column."""
    if f"mask/{name}" in batch:
        return np.asarray(batch[f"mask/{name}"])
    real = np.ones(np.shape(batch[name])[:2], bool)
    if (filler := facts.filler.get(name)) is not None and filler.shape == real.shape:
        real &= ~filler
    if column is not None and column.meaning.observed and HAS_OBSERVATION in batch:
        real &= batch[HAS_OBSERVATION]
    return real
