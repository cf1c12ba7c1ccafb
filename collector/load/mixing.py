"""The datasets of a mixture, each with its own windows and transforms."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from collector import _args
from collector._types import StorageOptions
from collector.dataset.dataset import Dataset
from collector.errors import UsageError
from collector.schema.columns import TASK, is_under
from collector.window.finishing import Transform
from collector.window.layout import Layout, Offsets, Padding, checked_layout
from collector.window.offer import Offer
from collector.write.live import Watchable


@dataclass(frozen=True)
class Share:
    """One dataset of a mixture. Give a list of them to `SequenceLoader`.

    `offsets` and `frame_skip` replace the loader's for this dataset. `transform` gets its windows
    alone, before the loader's own transform gets the whole batch.
    """

    data: Any
    _: KW_ONLY
    weight: float = 1.0
    offsets: Offsets | None = None
    frame_skip: int | None = None
    transform: Transform | Sequence[Transform] | None = None

    @property
    def states_rows(self) -> bool:
        return self.offsets is not None or self.frame_skip is not None


def mixture(
    data: Any, weights: Any, may_differ: bool = False, storage_options: StorageOptions = None
) -> list[Share]:
    """The datasets to draw from. A list without weights or shares is one dataset.

    If its members `may_differ` in their columns, they are mixed by their steps instead.
    """
    if isinstance(data, dict):
        raise UsageError("To mix datasets, pass a list of them and weights=, not a dict.")
    several = isinstance(data, Iterable) and not isinstance(data, str | bytes | Dataset)
    members = list(data) if several else [data]
    if any(isinstance(member, Share) for member in members):
        if weights is not None:
            raise UsageError("Each Share has its own weight=. Leave out the loader's weights=.")
        shares = [member if isinstance(member, Share) else Share(member) for member in members]
        weights = [share.weight for share in shares]
    elif weights is None and may_differ and len(members) > 1:
        shares = [
            Share(m if isinstance(m, Dataset) else Dataset(m, storage_options=storage_options))
            for m in members
        ]
        weights = [max(1, share.data.steps) for share in shares]
    elif weights is None:
        return [Share(_opened(members[0]) if len(members) == 1 else _joined(members))]
    else:
        shares = list(map(Share, members))
    weights = _args.shares("weights", weights)
    if len(weights) != len(shares):
        raise UsageError(
            f"weights must have one number for each of the {len(shares)} datasets, got "
            f"{len(weights)}."
        )
    pairs = zip(shares, weights, strict=True)
    return [replace(share, data=_opened(share.data), weight=weight) for share, weight in pairs]


def _opened(data: Any) -> Any:
    return Dataset(data) if isinstance(data, Watchable) else data


def _joined(members: list[Any]) -> Any:
    """Paths stay paths, since the loader may have to wait for them."""
    return Dataset(members) if any(isinstance(m, Dataset | Watchable) for m in members) else members


def layouts_of(
    shares: Sequence[Share],
    length: int | None,
    pad: Padding,
    offsets: Offsets | None,
    frame_skip: int | None,
    *more: Any,
) -> list[Layout]:
    """One for each share. If any skips frames, all give their actions an axis for that."""
    rows = [(s.offsets, s.frame_skip) if s.states_rows else (offsets, frame_skip) for s in shares]
    least = 1 if any(skip is not None for _, skip in rows) else None
    return [
        checked_layout(length, pad, own, least if skip is None and not own else skip, *more)
        for own, skip in rows
    ]


def of_one_share(
    layout: Layout, names: Sequence[str] | None, offers: Sequence[Offer], number: int
) -> tuple[Layout, Sequence[str] | None]:
    """Its `offsets` and `columns` without those that only other datasets have."""
    own = offers[number].index.columns
    every = {name for offer in offers for name in offer.index.columns}
    if names is None and TASK in every - own.keys():
        names = [*own, TASK]
    names = names and [name for name in names if name in own or name not in every or name == TASK]

    def stays(group: str) -> bool:
        return any(is_under(n, group) for n in own) or not any(is_under(n, group) for n in every)

    return layout._replace(offsets={g: o for g, o in layout.offsets.items() if stays(g)}), names
