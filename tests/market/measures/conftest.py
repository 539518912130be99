import polars as pl
import pytest

import market
from market.log.schema import Manifest
from market.log.writer import LogWriter
from tests.support import load_small_scenario


@pytest.fixture
def tiny_log():
    """Two steps on four items. In step 1, consumer 0 has two hits and consumer 1 no impression."""
    tables = {
        "consumers": {"consumer": [0, 1], "segment": ["a", "b"], "joined": 1},
        "items": {"item": [0, 1, 2, 3], "launched": 0, "category": list("xyxy")},
        "visits": {
            "step": [1, 1, 2],
            "consumer": [0, 1, 1],
            "relevant_on_offer": [3, 1, 0],
            "best_utility": [0.7, 0.7, 0.3],
            "pages": 1,
        },
        "impressions": {
            "step": [1, 1, 2],
            "consumer": [0, 0, 1],
            "item": [0, 1, 2],
            "rank": [1, 2, 1],
            "page": 1,
            "relevant": [True, True, False],
            "fallback": [False, True, False],
        },
        "purchases": {
            "step": [0, 1, 1, 2],
            "consumer": [0, 0, 1, 1],
            "item": [3, 0, 0, 2],
            "utility": [0.9, 0.6, 0.2, 0.1],
            "source": ["prior", "recommended", "organic", "recommended"],
        },
    }
    manifest = Manifest(name="", steps=2, slate=2, feedback="purchases", objective="utility")
    writer = LogWriter(manifest)
    writer.append_step(2, [(table, pl.DataFrame(rows)) for table, rows in tables.items()])
    return writer.flush()


@pytest.fixture(scope="session")
def launch_log():
    """Ten steps with prices, launches, visits without a purchase, and steps without a visit."""
    scenario = load_small_scenario(
        steps=10,
        consumers__purchase_probability=0.3,
        consumers__browse_probability=0.2,
        items__price=3,
        items__price_spread=1,
        dynamics={"launches": {"rate": 2}},
        site__slate=3,
    )
    return market.run(scenario, "random")
