"""The strategy `rules`, and the functions through which the site enforces its rules."""

import copy
import unicodedata
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

import attrs
import numpy as np

from strategies._kernels import jit_cached
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints, split_batches
from strategies._utils.errors import InputError, make_unknown_name_error, prefix_errors
from strategies._utils.validation import Count, Range, strategy_class
from strategies.base import Strategy, request_slates
from strategies.history import Cursor, History
from strategies.reranking import Reranker

POOL_FACTOR = 5  # the candidates requested for each position, and the growth of a retry
NO_CATEGORY = -1

CategoryName = str | int
CandidateSource = Callable[[Ints, int], Ints]  # from row indices and a length to ranked items


@strategy_class
class Rules(Reranker):
    """Another strategy's items, under a shop's business rules.

    The site's fallback and exploration obey the rules too.

    Attributes:
        base: The strategy that ranks the items: a spec or a strategy object.
        exclude_categories: A category, or a list of them, never to show. Names ignore case. In a
            market that is not fitted, a category's name is its number.
        margin_weight: Ranks the base's first `POOL_FACTOR * k` items by
            `margin ** margin_weight / rank`. 0 keeps their order, and 1 is the expected margin if
            sales fall as `1 / rank`.
        max_idle_steps: Excludes an item that has not sold in this many steps, counted back from
            the latest purchase. An item that has never sold counts from its launch.
        max_per_category: The most items of one category on a slate. Items with no category are
            not limited.
    """

    base: str | Strategy = "popular"
    exclude_categories: CategoryName | tuple[CategoryName, ...] = ()
    margin_weight: Annotated[float, Range(0, 10)] = 0.0
    max_idle_steps: Count | Literal["none"] = "none"
    max_per_category: Count | Literal["none"] = "none"

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _last_sale_steps: Floats = attrs.field(init=False, repr=False)  # by item, or NaN
    _is_in_excluded_category: Bools = attrs.field(init=False, repr=False)

    def accept(self, history: History) -> None:
        """Raise `InputError` if the market lacks what a rule needs, or if the base rejects it."""
        self._find_category_items(history)
        if self.max_per_category != "none":
            with prefix_errors("max_per_category"):
                _require_categories(history)
        if self.margin_weight and "margin" not in history.attributes:
            raise InputError(
                "margin_weight: the items have no margins; import their costs, or set items.price"
            )
        super().accept(history)

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        consumers = np.asarray(consumers)
        history = restrict_history(self, history)

        def request_candidates(rows: Ints, length: int) -> Ints:
            candidates = request_slates(self.ranker, history, consumers[rows], length, rng)
            return self._sort_by_margin(history, candidates)

        if self.max_per_category == "none":
            length = POOL_FACTOR * k if self.margin_weight else k
            return request_candidates(np.arange(len(consumers)), length)[:, :k]
        slates = np.full((len(consumers), k), EMPTY)
        fill_within_limit(slates, history, self.max_per_category, request_candidates)
        return slates

    def find_excluded_items(self, history: History) -> Bools:
        """Return a mask of the items that must not be shown, of shape `(n_items,)`."""
        if not self._cursor.follows(history):
            self._last_sale_steps = np.full(history.n_items, np.nan)
            self._is_in_excluded_category = self._find_category_items(history)
        new = self._cursor.advance(history)
        if self.max_idle_steps == "none" or not len(history):
            return self._is_in_excluded_category
        np.fmax.at(self._last_sale_steps, new.items, new.steps.astype(float))
        is_unsold = np.isnan(self._last_sale_steps)
        idle_since = np.where(is_unsold, history.attributes["launched"], self._last_sale_steps)
        is_idle = history.steps[-1] - idle_since >= self.max_idle_steps
        return np.asarray(self._is_in_excluded_category | is_idle)

    def _find_category_items(self, history: History) -> Bools:
        """Return a mask of the items in `exclude_categories`."""
        names = self.exclude_categories
        names = names if isinstance(names, tuple) else (names,)
        if not names:
            return np.zeros(history.n_items, bool)
        with prefix_errors("exclude_categories"):
            categories = _require_categories(history)
            labels = history.category_labels
            if labels is None:
                labels = np.arange(categories.max() + 1).astype(str)
            keys = np.array([label and _normalize_name(label) for label in labels], object)
            is_excluded = np.zeros(len(keys), bool)
            for name in names:
                is_match = keys == _normalize_name(name)
                if not is_match.any():
                    raise make_unknown_name_error("category", name, map(str, filter(None, labels)))
                is_excluded |= is_match
        return np.isin(categories, np.flatnonzero(is_excluded))

    def _sort_by_margin(self, history: History, candidates: Ints) -> Ints:
        if not self.margin_weight:
            return candidates
        margins = np.fmax(history.attributes["margin"][candidates], 0)  # 0 if it is unknown
        scores = margins**self.margin_weight / np.arange(1, candidates.shape[1] + 1)
        order = np.where(candidates == EMPTY, np.inf, -scores).argsort(axis=1, stable=True)
        return np.take_along_axis(candidates, order, axis=1)


def restrict_history(strategy: object, history: History) -> History:
    """Return `history` with the items that the rules of `strategy` exclude taken off sale.

    Whatever ranks by the result's eligibility obeys the exclusions, and has exact propensities.
    """
    for rules in _iter_rules(strategy):
        is_excluded = rules.find_excluded_items(history)
        on_sale = history.eligibility.on_sale
        if (on_sale & is_excluded).any():
            eligibility = copy.copy(history.eligibility)
            eligibility.set_on_sale(on_sale & ~is_excluded)
            history = attrs.evolve(history, eligibility=eligibility)
    return history


def get_category_limit(strategy: object) -> int | None:
    """Return the lowest `max_per_category` among the rules of `strategy`, or None."""
    limits = [rules.max_per_category for rules in _iter_rules(strategy)]
    return min((limit for limit in limits if limit != "none"), default=None)


def fill_within_limit(
    slates: Ints, history: History, limit: int, get_candidates: CandidateSource
) -> None:
    """Append candidates to `slates` in place, up to `limit` items of each category.

    Args:
        slates: Item ids of shape `(n_consumers, k)`, with any -1 at the end of a row.
        history: Provides the categories, and the items on sale.
        limit: The most items of one category on a slate.
        get_candidates: Returns eligible items for some rows, best first and padded with -1. It is
            called again with a greater length for the rows that are still short.
    """
    categories = _require_categories(history)
    if history.category_labels is not None:  # a fitted market gives an index to "no category" too
        is_named = np.append(history.category_labels.astype(bool), False)
        categories = np.where(is_named[categories], categories, NO_CATEGORY)
    # If the categories are too few to fill a slate, this bound avoids a scan of the catalog.
    sizes = np.bincount(categories[history.eligibility.on_sale] - NO_CATEGORY, minlength=1)
    max_count = min(slates.shape[1], sizes[0] + sizes[1:].clip(max=limit).sum())

    is_open = np.ones(len(slates), bool)
    length = slates.shape[1]
    while len(rows := np.flatnonzero(is_open & ((slates != EMPTY).sum(axis=1) < max_count))):
        length = min(POOL_FACTOR * length, history.n_items)
        for batch in split_batches(len(rows), length):
            candidates = get_candidates(rows[batch], length)
            _append_candidates(slates, rows[batch], candidates, categories, limit)
            is_open[rows[batch]] = (candidates != EMPTY).sum(axis=1) == length
        if length == history.n_items:
            break


def _iter_rules(strategy: object) -> Iterator[Rules]:
    """Yield each `Rules` among `strategy` and its bases."""
    while isinstance(strategy, Reranker):
        if isinstance(strategy, Rules):
            yield strategy
        strategy = getattr(strategy, "ranker", None)


def _require_categories(history: History) -> Ints:
    if "category" not in history.attributes:
        raise InputError(
            "the items have no public categories; import them with --items, "
            "or set items.public_categories=true"
        )
    return np.array(history.attributes["category"], np.int64)


def _normalize_name(name: CategoryName) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


@jit_cached
def _append_candidates(
    slates: Ints, rows: Ints, candidates: Ints, categories: Ints, limit: int
) -> None:
    for index, row in enumerate(rows):
        slate = slates[row]
        count = (slate != EMPTY).sum()
        for item in candidates[index]:
            if item == EMPTY or count == len(slate):
                continue
            same_category_count = 0
            for slate_item in slate[:count]:
                if slate_item == item:
                    break
                if categories[slate_item] == categories[item] != NO_CATEGORY:
                    same_category_count += 1
            else:
                if same_category_count < limit:
                    slate[count] = item
                    count += 1
