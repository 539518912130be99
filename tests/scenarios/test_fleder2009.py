import numpy as np
import pytest

from market.config.bundled import fleder2009
from strategies import History


@pytest.mark.slow
def test_fleder_verdicts_are_as_pinned_in_a_short_run(monkeypatch, tmp_path):
    monkeypatch.setattr(fleder2009, "STEPS", 30)
    reproduction = fleder2009.reproduce(tmp_path, seeds=3, jobs=1, report=False)
    assert [(claim.name, claim.verdict) for claim in reproduction.claims] == [
        ("F1", "holds"),
        ("F1", "inconclusive"),
        ("F2", "holds"),
        ("F3", "holds"),
    ]


@pytest.mark.parametrize(("discounted", "best_item"), [(False, 0), (True, 1)])
def test_neighbor_sales_discounts_by_total_sales(discounted, best_item):
    # Consumer 11 is the least similar to consumer 0, so their purchases count only in the totals.
    consumers = [*range(11), 0, 1, *[11] * 40]
    items = [*[0] * 11, 1, 1, *[0, 2] * 20]
    history = History.of(consumers, items, n_consumers=12, n_items=3, repeats=True)
    strategy = fleder2009.NeighborSales(discounted)
    slates = strategy.recommend(history, [0], 3, np.random.default_rng(0))
    assert slates.tolist() == [[best_item, 1 - best_item, -1]]
