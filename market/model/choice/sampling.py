"""Sampling of baskets without replacement, by odds, from the catalog or from a slate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads `scipy.special` lazily, on first use

from market.model.choice.base import Shoppers
from market.model.item_groups import ItemGroups
from market.model.world import World
from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.keyed_random import Key, derive_key, sample_uniform
from strategies._kernels.primitives import dot
from strategies._kernels.sparse_rows import SparseRows, get_row_ids
from strategies._utils.arrays import EMPTY, Floats, Ints

MAX_ATTEMPTS = 8  # of rejection sampling within a group, before its items are scanned
BLOCK_SIZE = 256  # item groups whose odds are summed together, so that a pick reads few groups
MIN_REMAINING_SHARE = 1e-15  # of a group's odds, so that rounding cannot empty a nonempty group


class BasketBatch(NamedTuple):
    """The input and output arrays of a kernel that fills baskets, one row at a time.

    Attributes:
        consumers: The shoppers' ids, shape `(n_shoppers,)`.
        slates: Their slates, shape `(n_shoppers, k)`.
        basket_sizes: Their numbers of picks, shape `(n_shoppers,)`.
        baskets: The output, initially -1, shape `(n_shoppers, max basket size)`.
        group_of_item: Each item's group, shape `(n_items,)`.
        excluded_items: The items that each shopper may not buy.
        exclusion_marks: For each item, the last row from which it is excluded.
    """

    consumers: Ints
    slates: Ints
    basket_sizes: Ints
    baskets: Ints
    group_of_item: Ints
    excluded_items: SparseRows
    exclusion_marks: Ints

    @classmethod
    def from_shoppers(cls, world: World, shoppers: Shoppers) -> "BasketBatch":
        """Allocate empty baskets for `shoppers`."""
        consumers = shoppers.consumers
        return cls(
            consumers=consumers,
            slates=shoppers.slates,
            basket_sizes=shoppers.wanted,
            baskets=np.full((len(consumers), max(1, shoppers.wanted.max())), EMPTY),
            group_of_item=world.groups.group_of_item,
            excluded_items=world.eligibility.barred(consumers),
            exclusion_marks=world.eligibility.create_exclusion_marks(),
        )


class CatalogOdds(NamedTuple):
    """The item factor of the odds, indexed for sampling within an item group.

    Attributes:
        items: The items on sale, sorted by group.
        offsets: Group `g` is `items[offsets[g] : offsets[g + 1]]`.
        sizes: The number of items on sale in each group.
        by_item: The factor, shape `(n_items,)`.
        by_group: Its sum over each group.
        cumulative: Its cumulative sum along `items`, which restarts with each group.
    """

    items: Ints
    offsets: Ints
    sizes: Ints
    by_item: Floats
    by_group: Floats
    cumulative: Floats

    @classmethod
    def from_groups(cls, groups: ItemGroups, item_odds: Floats) -> "CatalogOdds":
        """Index `item_odds`, which has shape `(n_items,)` and is 0 for every item off sale."""
        return cls(
            items=groups.items,
            offsets=groups.offsets,
            sizes=groups.sizes,
            by_item=item_odds,
            by_group=groups.sum_by_group(item_odds),
            cumulative=_accumulate_within_groups(item_odds[groups.items], groups.offsets),
        )


class SamplingParameters(NamedTuple):
    """The parameters of `fill_baskets` that all shoppers share.

    Attributes:
        slate_probability: The probability that a pick is restricted to the slate.
        search_probability: The probability that a pick from the catalog succeeds.
        attention: The number of items that the catalog counts as, against buying nothing.
        position_weights: The factor on the odds at each slate position, shape `(k,)`.
    """

    slate_probability: float
    search_probability: float
    attention: float
    position_weights: Floats


def compute_basket_sizes(mean_sizes: Floats, dispersion: float, uniform_samples: Floats) -> Floats:
    """Convert `uniform_samples` to sizes of 1 plus a negative binomial count.

    `dispersion` is the reciprocal of its shape. The count is geometric at 1, and Poisson near 0.
    """
    probability = 1 / (1 + dispersion * (mean_sizes - 1))
    if dispersion == 1:
        with np.errstate(divide="ignore"):
            return np.asarray(1 + np.floor(np.log(uniform_samples) / np.log1p(-probability)))
    counts = scipy.special.nbdtrik(1 - uniform_samples, 1 / dispersion, probability)
    return np.where(mean_sizes > 1, 1 + np.ceil(counts), 1)


def stack_baskets(batches: Sequence[Ints]) -> Ints:
    """Stack arrays of baskets vertically, padded with -1 to the greatest width."""
    if len(batches) == 1:
        return batches[0]
    width = max(batch.shape[1] for batch in batches)
    baskets = np.full((sum(map(len, batches)), width), EMPTY)
    start = 0
    for batch in batches:
        baskets[start : start + len(batch), : batch.shape[1]] = batch
        start += len(batch)
    return baskets


@jit_inline
def is_eligible(exclusion_marks: Ints, row: int, item: int) -> bool:
    """Return whether `item` is neither -1 nor marked as excluded from `row`."""
    return bool((item != EMPTY) & (exclusion_marks[item] < row))


@jit_cached
def fill_baskets(
    batch: BasketBatch,
    parameters: SamplingParameters,
    group_odds: Floats,
    outside_odds: Floats,
    catalog: CatalogOdds,
    key: Key,
) -> None:
    """Sample each shopper's picks into `batch.baskets`. A pick that buys nothing stays -1.

    A pick from the catalog samples a block of groups, then a group, and then an item.

    Args:
        batch: The shoppers and their baskets.
        parameters: The parameters that all shoppers share.
        group_odds: The consumer factor of the odds, shape `(n_shoppers, n_groups)`.
        outside_odds: The odds of buying nothing, shape `(n_shoppers,)`.
        catalog: The item factor of the odds.
        key: The key of the random stream.
    """
    consumers, slates, basket_sizes, baskets, group_of_item, excluded_items, exclusion_marks = batch
    item_odds = catalog.by_item
    full_odds = catalog.by_group
    # By group, the item factor's sum and the item count that remain for the current shopper.
    remaining_odds = full_odds.copy()
    remaining_counts = catalog.sizes.copy()
    n_on_sale = catalog.offsets[-1]
    block_odds = np.empty(-(-len(remaining_odds) // BLOCK_SIZE))
    block_weights = np.ones(len(block_odds))
    slate_odds = np.empty(slates.shape[1])
    for row, consumer in enumerate(consumers):
        n_eligible = n_on_sale
        for item in get_row_ids(excluded_items, row):
            if is_eligible(exclusion_marks, row, item):
                exclusion_marks[item] = row
                n_eligible -= 1
                group = group_of_item[item]
                _remove_item(remaining_odds, remaining_counts, group, item_odds[item], full_odds)
        for block in range(len(block_odds)):
            _update_block_odds(block_odds, block, group_odds[row], remaining_odds)

        for pick in range(basket_sizes[row]):
            pick_key = derive_key(derive_key(key, consumer), pick)
            chosen = EMPTY
            slate_odds[:] = 0
            if sample_uniform(pick_key, 0) < parameters.slate_probability:
                for position, item in enumerate(slates[row]):
                    if is_eligible(exclusion_marks, row, item):
                        group = group_of_item[item]
                        slate_odds[position] = item_odds[item] * group_odds[row, group]
            if slate_odds.any():
                weights = parameters.position_weights
                position = _sample_option(
                    slate_odds, weights, outside_odds[row], derive_key(pick_key, 2)
                )
                chosen = EMPTY if position == EMPTY else slates[row, position]
            elif n_eligible and sample_uniform(pick_key, 1) < parameters.search_probability:
                outside = outside_odds[row] * max(1.0, n_eligible / parameters.attention)
                block = _sample_option(block_odds, block_weights, outside, derive_key(pick_key, 2))
                if block != EMPTY:
                    span = slice(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
                    group = block * BLOCK_SIZE + _sample_option(
                        group_odds[row][span], remaining_odds[span], 0.0, derive_key(pick_key, 3)
                    )
                    item_key = derive_key(pick_key, 4)
                    chosen = _sample_from_group(group, catalog, exclusion_marks, row, item_key)
            if chosen != EMPTY:
                baskets[row, pick] = chosen
                exclusion_marks[chosen] = row
                n_eligible -= 1
                group = group_of_item[chosen]
                _remove_item(remaining_odds, remaining_counts, group, item_odds[chosen], full_odds)
                _update_block_odds(block_odds, group // BLOCK_SIZE, group_odds[row], remaining_odds)

        excluded = get_row_ids(excluded_items, row)
        _restore_groups(excluded, group_of_item, remaining_odds, remaining_counts, catalog)
        _restore_groups(baskets[row], group_of_item, remaining_odds, remaining_counts, catalog)


@jit_cached
def _accumulate_within_groups(odds: Floats, offsets: Ints) -> Floats:
    for group in range(len(offsets) - 1):
        for index in range(offsets[group] + 1, offsets[group + 1]):
            odds[index] += odds[index - 1]
    return odds


@jit_inline
def _remove_item(
    remaining_odds: Floats, remaining_counts: Ints, group: int, item_odds: float, full_odds: Floats
) -> None:
    remaining_counts[group] -= 1
    odds = max(remaining_odds[group] - item_odds, MIN_REMAINING_SHARE * full_odds[group])
    remaining_odds[group] = odds * (remaining_counts[group] > 0)  # a boolean, to avoid a branch


@jit_inline
def _restore_groups(
    items: Any,
    group_of_item: Ints,
    remaining_odds: Floats,
    remaining_counts: Ints,
    catalog: CatalogOdds,
) -> None:
    """Undo `_remove_item` for the groups of `items`."""
    for item in items:
        group = group_of_item[item]
        remaining_odds[group] = catalog.by_group[group]
        remaining_counts[group] = catalog.sizes[group]


@jit_inline
def _update_block_odds(
    block_odds: Floats, block: int, group_odds: Floats, remaining_odds: Floats
) -> None:
    span = slice(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)
    squared = False
    block_odds[block] = dot(group_odds[span], remaining_odds[span], squared)


@jit_inline
def _sample_option(odds: Floats, weights: Floats, outside_odds: float, key: Key) -> int:
    """Sample an index in proportion to `odds * weights`, or -1 in proportion to `outside_odds`.

    The option with the smallest exponential variate wins. Each option has a separate sample, so a
    change in one option's odds seldom changes the winner, and paired runs stay correlated.
    """
    winner = EMPTY
    min_time = -np.log(sample_uniform(key, len(odds))) / outside_odds
    for option in range(len(odds)):
        rate = odds[option] * weights[option]
        uniform_sample = sample_uniform(key, option)
        # The bound -log(u) >= 1 - u avoids most of the logarithms.
        if 1 - uniform_sample < min_time * rate and -np.log(uniform_sample) < min_time * rate:
            winner = option
            min_time = -np.log(uniform_sample) / rate
    return winner


@jit_inline
def _sample_from_group(
    group: int, catalog: CatalogOdds, exclusion_marks: Ints, row: int, key: Key
) -> int:
    """Sample an eligible item of `group` in proportion to its item factor."""
    start = catalog.offsets[group]
    end = catalog.offsets[group + 1]
    items = catalog.items[start:end]
    cumulative = catalog.cumulative[start:end]
    for attempt in range(MAX_ATTEMPTS):
        item = items[np.searchsorted(cumulative, sample_uniform(key, attempt) * cumulative[-1])]
        if is_eligible(exclusion_marks, row, item):
            return int(item)
    weights = (exclusion_marks[items] < row).astype(np.float64)  # most of the group is excluded
    index = _sample_option(catalog.by_item[items], weights, 0.0, derive_key(key, MAX_ATTEMPTS))
    return int(items[index])
