"""Category taste: each consumer likes a few categories, without ratings (Umeda et al. 2009)."""

from typing import Annotated

import attrs
import numpy as np

from market.model.preferences.base import Preferences
from market.model.random_streams import Draws
from strategies._utils.arrays import Floats, Ints, split_batches
from strategies._utils.errors import InputError
from strategies._utils.validation import Count, Range, config_class
from strategies.memory import MemoryRequirements, RunSize


@config_class
class CategoryTaste:
    """A taste in which an item's utility depends only on its category.

    Attributes:
        categories: The number of categories.
        liked: The number of random categories in which a consumer's utility is 1.
        unliked: The utility in the other categories.
        size_skew: The size of the n-th category is proportional to `n ** -size_skew`.
    """

    categories: Annotated[int, Range(1, 10_000)] = 10
    liked: Count = 1
    unliked: Annotated[float, Range(0, 0.49)] = 0.0
    size_skew: Annotated[float, Range(0, 10)] = 0.0

    def __attrs_post_init__(self) -> None:
        if self.liked > self.categories:
            raise InputError(f"liked is {self.liked}, but there are {self.categories} categories")

    def complete_size(self, size: RunSize) -> RunSize:
        """Return `size` with the fields that depend on the taste."""
        count = self.categories
        return attrs.evolve(size, rated=False, categories=count, dimensions=count)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the bytes of two utility matrices, because a run starts by copying it."""
        return {"taste.categories or consumers.count": 16 * self.categories * size.consumers}

    def draw(self, n_consumers: int, n_items: int, draws: Draws) -> "CategoryPreferences":
        """Sample each consumer's liked categories, and each item's category."""
        utility = np.full((n_consumers, self.categories), self.unliked)
        for batch in split_batches(n_consumers, self.categories):
            keys = draws.of("consumers").uniforms(np.arange(n_consumers)[batch], self.categories)
            np.put_along_axis(utility[batch], keys.argsort()[:, : self.liked], 1.0, axis=1)

        relative_sizes = np.arange(1.0, self.categories + 1) ** -self.size_skew
        boundaries = np.round(n_items * relative_sizes.cumsum() / relative_sizes.sum())
        permutation = draws.of("items").shuffled(n_items)
        return CategoryPreferences(utility, np.searchsorted(boundaries, permutation, side="right"))


@attrs.define(eq=False)
class CategoryPreferences(Preferences):
    """One run's sample of a `CategoryTaste`.

    Attributes:
        category_utility: Each consumer's utility by category, shape `(n_consumers, n_categories)`.
        categories: Each item's category, shape `(n_items,)`.
    """

    category_utility: Floats
    categories: Ints

    by_category = True
    thread_safe = True

    @property
    def consumer_points(self) -> Floats:  # type: ignore[override]
        return self.category_utility

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        """Return each consumer's utility for the category of the paired item."""
        return self.category_utility[consumers, self.categories[items]]

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        """Raise the item's category, and scale the others down so that the total is preserved."""
        category = self.categories[items]
        current = self.category_utility[consumers, category]
        gain = share * (1 - current)
        remainder = self.category_utility[consumers].sum(axis=1) - current
        loss_share = np.divide(gain, remainder, out=np.zeros(len(gain)), where=remainder > 0)
        self.category_utility[consumers] *= 1 - loss_share.clip(0, 1)[:, None]
        self.category_utility[consumers, category] = current + gain
