"""Scoring real and simulated purchases by what simple recommenders would predict of them."""

import numpy as np
import polars as pl

from market.fitting.copurchases import find_nearest_copurchases, get_baskets
from market.fitting.dataset import build_history
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.arrays import Ints
from strategies.basic import Popular
from strategies.knn.recommenders import UserCF

N_NEAREST = 4
SLATE_SIZE = 10
MAX_CONSUMERS = 1000
HIT_STRATEGIES = {"popular": Popular, "user-cf": UserCF}


class BasketScorer:
    """Predictions from a train set of orders.

    Args:
        train: The train set.
        consumers: The id in `train` of each existing consumer of the test period.
        repeats: Whether a consumer can buy an item again.
    """

    def __init__(self, train: InteractionDataset, consumers: Ints, *, repeats: bool) -> None:
        items, nearest = find_nearest_copurchases(get_baskets(train), N_NEAREST).tocoo().coords
        self._nearest = pl.DataFrame({"item": items, "nearest": nearest}).cast(pl.Int64)
        rng = np.random.default_rng(0)
        self._sample = np.sort(rng.permutation(len(consumers))[:MAX_CONSUMERS])
        history = build_history(train, repeats)
        self._slate_keys = {}
        for name, strategy in HIT_STRATEGIES.items():
            slates = strategy().recommend(history, consumers[self._sample], SLATE_SIZE, rng)
            self._slate_keys[name] = (self._sample[:, None] << 32 | slates).ravel()

    def add_scores(self, purchases: pl.DataFrame) -> pl.DataFrame:
        """Add columns to the test period's `purchases`, which are null where they do not apply.

        `nearest_share` is the fraction of the item's nearest co-purchases that its basket holds.
        The name of each of `HIT_STRATEGIES` says whether the consumer's slate held the item.
        """
        purchases = purchases.with_columns(pl.col("consumer", "item").cast(pl.Int64))
        keys = ["step", "consumer", "item"]
        in_basket = purchases.select("step", "consumer", nearest="item", is_present=True)
        shares = (
            purchases.select(keys)
            .join(self._nearest, "item")
            .join(in_basket, ["step", "consumer", "nearest"], "left")
            .group_by(keys)
            .agg(nearest_share=pl.col("is_present").fill_null(False).mean())
        )
        is_sampled = pl.col("consumer").is_in(self._sample.tolist())
        pair_keys = pl.col("consumer") * 2**32 + pl.col("item")
        return purchases.join(shares, keys, "left", maintain_order="left").with_columns(
            pl.when(is_sampled).then(pair_keys.is_in(slate_keys.tolist())).alias(name)
            for name, slate_keys in self._slate_keys.items()
        )
