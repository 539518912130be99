"""A small fitted shop whose ids are easy to find in text, and whose titles look like markup."""

from datetime import date, timedelta
from functools import cache

import numpy as np
import polars as pl

import market

CONSUMER_COUNT = 120
CONSUMER_PREFIX = "private-"
MARKUP = "<b>&amp;</b>"


@cache
def generate_orders():
    """Generate 12 weeks of orders. Every tenth line has no customer."""
    rng = np.random.default_rng(0)
    row_count = 1500
    consumers = rng.permutation(row_count) % CONSUMER_COUNT
    items = 10 * (consumers % 4) + rng.integers(10, size=row_count)
    return pl.DataFrame(
        {
            "customer": [
                f"{CONSUMER_PREFIX}{consumer}" if index % 10 else None
                for index, consumer in enumerate(consumers)
            ],
            "sku": [f"sku{item}" for item in items],
            "title": [f"{MARKUP} {item}\n{'WIDE MUG ' * 9}" for item in items],
            "date": [
                date(2024, 1, 1) + timedelta(int(day)) for day in rng.integers(84, size=row_count)
            ],
            "price": 5.0 + items,
        }
    )


@cache
def fit_shop():
    """Return the market of `generate_orders`, for three weeks from 25 March 2024."""
    scenario = market.fit(market.import_history(generate_orders(), step="1w"))
    return market.load_scenario(scenario, {"steps": 3, "site.slate": 4})
