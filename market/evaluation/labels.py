"""The labels that users give to the strategies that they evaluate."""

from collections.abc import Iterable, Mapping
from typing import Any


def index_strategies(strategies: Any) -> Mapping[str | int, Any]:
    """Return the strategies by label, or by index where they have none.

    Args:
        strategies: One strategy, an iterable of them, or a mapping of them by label. In a mapping,
            a key that is not a string leaves its strategy without a label.
    """
    if isinstance(strategies, Mapping):
        return strategies
    is_single = isinstance(strategies, str) or not isinstance(strategies, Iterable)
    return dict(enumerate([strategies] if is_single else strategies))


def split_labels(strategies: Any) -> tuple[list[str | None], list[Any]]:
    """Return the labels of `index_strategies`, with None for an index, and the strategies."""
    strategies = index_strategies(strategies)
    return [key if isinstance(key, str) else None for key in strategies], list(strategies.values())
