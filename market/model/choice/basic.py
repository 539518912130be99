"""The choice models of the two reproduced papers, which ignore prices."""

import numpy as np

from market.model.choice.base import Shoppers
from market.model.choice.sampling import BasketBatch, is_eligible, stack_baskets
from market.model.random_streams import Draws
from market.model.world import World
from strategies._kernels import jit_cached
from strategies._kernels.keyed_random import Key, derive_key, sample_uniform
from strategies._kernels.primitives import find_lower_bound
from strategies._kernels.sparse_rows import get_row_ids
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies._utils.errors import InputError
from strategies._utils.validation import Weight, config_class
from strategies.eligibility import mark_excluded

MIN_TOTAL_APPEAL = 1e-300  # below this, the shopper has nothing to buy


@config_class
class FirstChoice:
    """Shoppers buy from the top of the slate, or nothing if it is empty (Yamashita et al. 2009)."""

    def choose(self, world: World, shoppers: Shoppers, draws: Draws) -> Ints:
        """Return the first `shoppers.wanted` items of each slate, padded with -1."""
        top_items = shoppers.slates[:, : shoppers.wanted.max()]
        return np.where(np.arange(top_items.shape[1]) < shoppers.wanted[:, None], top_items, EMPTY)


@config_class
class WeightedChoice:
    """Shoppers sample from all eligible items in proportion to appeal (Umeda et al. 2009).

        appeal = taste * utility + recommended * [on the slate] + popularity * sold / highest sold

    Attributes:
        taste: The weight of the item's utility.
        recommended: The weight of being on the slate.
        popularity: The weight of the item's sales, relative to the bestseller's.
    """

    taste: Weight = 0.9
    recommended: Weight = 0.1
    popularity: Weight = 0.0

    def __attrs_post_init__(self) -> None:
        if not self.taste + self.recommended + self.popularity:
            raise InputError("taste, recommended and popularity cannot all be 0")

    def choose(self, world: World, shoppers: Shoppers, draws: Draws) -> Ints:
        """Sample a row of distinct items for each shopper, padded with -1."""
        groups = world.groups
        sales = np.where(world.items.on_sale, world.items.sold, 0)
        cumulative_sales = sales.cumsum()
        weights = (self.taste, self.recommended, self.popularity / max(1, sales.max()))
        key = draws.key

        def sample_batch(rows: slice) -> Ints:
            batch = BasketBatch.from_shoppers(world, shoppers.take(rows))
            utility = np.maximum(groups.get_utility(batch.consumers), 0.0, dtype=float, order="C")
            eligible_counts = groups.count_eligible(batch.consumers)
            _fill_weighted_baskets(
                batch,
                weights,
                utility,
                eligible_counts,
                groups.items,
                groups.offsets,
                sales,
                cumulative_sales,
                key,
            )
            return batch.baskets

        return stack_baskets(groups.map_batches(len(shoppers.consumers), sample_batch))


@jit_cached
def _fill_weighted_baskets(
    batch: BasketBatch,
    weights: tuple[float, float, float],
    utility: Floats,
    eligible_counts: Ints,
    grouped_items: Ints,
    offsets: Ints,
    sales: Ints,
    cumulative_sales: Ints,
    key: Key,
) -> None:
    """Fill `batch.baskets`, given `utility` and `eligible_counts` by shopper and item group.

    Appeal is a mixture, so each pick samples a component by its total over the eligible items,
    and then an item from that component. Neither sample scans the catalog.
    """
    consumers, slates, basket_sizes, baskets, group_of_item, excluded_items, exclusion_marks = batch
    taste_weight, slate_weight, sales_weight = weights
    n_groups = utility.shape[1]
    k = slates.shape[1]
    # The components are each item group, each slate position, and popularity.
    cumulative_appeal = np.empty(n_groups + k + 1)
    for row, consumer in enumerate(consumers):
        mark_excluded(exclusion_marks, excluded_items, row)
        eligible_sales = cumulative_sales[-1]
        for item in get_row_ids(excluded_items, row):
            eligible_sales -= sales[item]
        for pick in range(basket_sizes[row]):
            total = 0.0
            for group in range(n_groups):
                total += taste_weight * utility[row, group] * eligible_counts[row, group]
                cumulative_appeal[group] = total
            for position, slate_item in enumerate(slates[row]):
                total += slate_weight * is_eligible(exclusion_marks, row, slate_item)  # branchless
                cumulative_appeal[n_groups + position] = total
            total += sales_weight * eligible_sales
            cumulative_appeal[-1] = total
            if total < MIN_TOTAL_APPEAL:
                break

            pick_key = derive_key(derive_key(key, consumer), pick)
            appeal = sample_uniform(pick_key, 0) * total
            component = find_lower_bound(cumulative_appeal, 0, len(cumulative_appeal), appeal)
            chosen = EMPTY
            attempt = 1
            while not is_eligible(exclusion_marks, row, chosen):  # rejection sampling
                uniform_sample = sample_uniform(pick_key, attempt)
                attempt += 1
                if component < n_groups:
                    start = offsets[component]
                    group_size = offsets[component + 1] - start
                    chosen = grouped_items[start + int(uniform_sample * group_size)]
                elif component < n_groups + k:
                    chosen = slates[row, component - n_groups]
                else:
                    sale_number = int(uniform_sample * cumulative_sales[-1]) + 1
                    chosen = find_lower_bound(cumulative_sales, 0, len(sales), sale_number)
            baskets[row, pick] = chosen
            exclusion_marks[chosen] = row
            eligible_counts[row, group_of_item[chosen]] -= 1
            eligible_sales -= sales[chosen]
