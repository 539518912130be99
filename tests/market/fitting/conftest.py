from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from tests.market.fitting.histories import START


@pytest.fixture(scope="session")
def shop_directory(tmp_path_factory):
    """A directory with `history`, of orders by a growing population, and its fit `shop.toml`."""
    directory = tmp_path_factory.mktemp("fitted")
    rng = np.random.default_rng(0)
    rows = [
        (f"0{consumer}", f"i{item}", START + timedelta(day), 1.0 + item, f"kind {item % 3}")
        for day in range(40)
        for consumer in rng.choice(20 + 3 * day, 12, replace=False)
        for item in {consumer % 60, *(3 * rng.integers(0, 20, 3) + consumer % 3)}
    ]
    orders = pl.DataFrame(rows, ["user", "item", "date", "price", "category"], orient="row")
    # The name must be escaped in TOML.
    history = market.import_history(orders, directory / "history", name='a "shop"\nsteps = 1')
    market.fit(history, directory / "shop.toml")
    return directory


@pytest.fixture
def shop(shop_directory):
    return market.load_scenario(shop_directory / "shop.toml", {"steps": 12})
