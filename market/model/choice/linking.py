"""Turning independent picks into baskets with complements and without substitutes.

Complements must not change how often a consumer buys each item, which the fit has calibrated. So a
pick proposes a bundle: the items that a random subset of the links connects it to, among those
whose odds exceed a uniform fraction of its own. Every member then proposes a given bundle at the
same rate. Accepting it with probability `1 / size` thus leaves the expected sales of each item, and
the expected size of the basket, unchanged.
"""

from typing import NamedTuple

import numpy as np

from market.model.links import ItemLinks
from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key, derive_key, sample_uniform
from strategies._kernels.sparse_rows import SparseRows, get_row_ids, get_row_values
from strategies._utils.arrays import EMPTY, Floats, Ints

MAX_BUNDLE_SIZE = 24

# The state of an item for the shopper being processed.
_FREE, _IN_BUNDLE, _RULED_OUT, _PICKED = range(4)


class PickBatch(NamedTuple):
    """Independent picks, and the odds from which they were sampled.

    Attributes:
        ids: A distinct id for each shopper, which keys their random numbers.
        picks: Each shopper's picks in the order of sampling, padded with -1. Those beyond the
            basket size replace any that a substitute rules out, and any duplicates.
        basket_sizes: The number of picks to keep.
        odds_rows: Each shopper's row of `consumer_odds`.
        consumer_odds: The consumer factor of the odds, with a column for each item.
        item_odds: The item factor, which is 0 for an item that is off sale.
        excluded_items: For each row of `consumer_odds`, the items that may not be bought.
    """

    ids: Ints
    picks: Ints
    basket_sizes: Ints
    odds_rows: Ints
    consumer_odds: Floats
    item_odds: Floats
    excluded_items: SparseRows


def count_required_picks(links: ItemLinks, basket_sizes: Ints) -> Ints:
    """Return how many picks to sample for `basket_sizes`, with spares for the substitutes."""
    if not len(links.substitutes.ids):
        return basket_sizes
    return np.where(basket_sizes > 1, basket_sizes + 2 + basket_sizes // 8, basket_sizes)


def link_picks(batch: PickBatch, links: ItemLinks, key: Key) -> Ints:
    """Return a basket for each shopper, padded with -1. A bundle's items are adjacent."""
    width = 2 * batch.basket_sizes.max() + MAX_BUNDLE_SIZE
    baskets = np.full((len(batch.ids), width), EMPTY)
    max_size = _write_baskets(batch, links.complements, links.substitutes, key, baskets)
    return baskets[:, : max(1, max_size)]


@jit_cached
def _write_baskets(
    batch: PickBatch, complements: SparseRows, substitutes: SparseRows, key: Key, baskets: Ints
) -> int:
    """Fill `baskets`, and return the size of the largest."""
    states = np.full(len(batch.item_odds), _FREE, np.int8)
    picks = np.empty(batch.picks.shape[1], np.int64)
    bundles = np.empty((len(picks), MAX_BUNDLE_SIZE), np.int64)
    bundle_sizes = np.empty(len(picks), np.int64)
    max_size = 0
    for row in range(len(baskets)):
        shopper_key = derive_key(key, batch.ids[row])
        odds = batch.consumer_odds[batch.odds_rows[row]]
        excluded_items = get_row_ids(batch.excluded_items, batch.odds_rows[row])
        for item in excluded_items:
            states[item] = _RULED_OUT
        n_picks = 0
        for item in batch.picks[row]:
            if n_picks < batch.basket_sizes[row] and item != EMPTY and states[item] == _FREE:
                picks[n_picks] = item
                n_picks += 1
                states[item] = _PICKED
                _rule_out_substitutes(item, substitutes, derive_key(shopper_key, 2 * item), states)

        expected_bundles = 0.0
        for index in range(n_picks):
            pick_key = derive_key(shopper_key, 2 * picks[index] + 1)
            bundles[index, 0] = picks[index]
            bundle_sizes[index] = _grow_bundle(
                bundles[index], complements, odds, batch.item_odds, pick_key, states
            )
            expected_bundles += 1 / bundle_sizes[index]

        # Systematic sampling accepts at least one bundle if one is expected. Otherwise the picks
        # stay single, which gives each item the same expected sales, so no basket becomes empty.
        if expected_bundles < 1:
            bundle_sizes[:] = 1
        cumulative = sample_uniform(shopper_key, 2 * len(states))
        size = 0
        for index in range(n_picks):
            cumulative += 1 / bundle_sizes[index]
            if cumulative < 1:
                continue
            cumulative -= 1
            for item in bundles[index, : bundle_sizes[index]]:
                if states[item] != _IN_BUNDLE and size < baskets.shape[1]:
                    states[item] = _IN_BUNDLE
                    baskets[row, size] = item
                    size += 1
        max_size = max(max_size, size)

        for item in excluded_items:
            states[item] = _FREE
        for item in baskets[row, :size]:
            states[item] = _FREE
        for item in picks[:n_picks]:
            states[item] = _FREE
            for substitute in get_row_ids(substitutes, item):
                states[substitute] = _FREE
    return max_size


@jit_cached
def _rule_out_substitutes(item: int, substitutes: SparseRows, key: Key, states: Ints) -> None:
    probabilities = get_row_values(substitutes, item)
    for entry, substitute in enumerate(get_row_ids(substitutes, item)):
        if states[substitute] == _FREE and sample_uniform(key, substitute) < probabilities[entry]:
            states[substitute] = _RULED_OUT


@jit_cached
def _grow_bundle(
    bundle: Ints,
    complements: SparseRows,
    consumer_odds: Floats,
    item_odds: Floats,
    key: Key,
    states: Ints,
) -> int:
    """Extend `bundle` from its first item by breadth-first search, and return its size."""
    min_odds = sample_uniform(key, len(states)) * consumer_odds[bundle[0]] * item_odds[bundle[0]]
    size = 1
    index = 0
    while index < size:
        source = bundle[index]
        source_key = derive_key(key, source)
        probabilities = get_row_values(complements, source)
        for entry, item in enumerate(get_row_ids(complements, source)):
            if (
                sample_uniform(source_key, item) < probabilities[entry]
                and states[item] == _FREE
                and consumer_odds[item] * item_odds[item] > min_odds
                and size < len(bundle)
            ):
                states[item] = _IN_BUNDLE
                bundle[size] = item
                size += 1
        index += 1
    for item in bundle[1:size]:
        states[item] = _FREE
    return size
