"""Complements and substitutes: their fit, their baskets, and their effect on product pages."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import market
from market.fitting.calibration import calibrate_market
from market.fitting.copurchases import find_substitutes, get_baskets
from market.fitting.dataset import read_dataset
from market.fitting.level import fit_level
from market.fitting.scenario_file import build_unsaved_scenario
from strategies import Scorer
from tests.market.fitting.histories import START

pytestmark = pytest.mark.slow

VISIT_KEY = ["step", "consumer"]
N_PAIRS = 5
COMPLEMENTS = {f"cup{pair}": f"saucer{pair}" for pair in range(N_PAIRS)}
SUBSTITUTES = {f"brand{pair}": f"generic{pair}" for pair in range(N_PAIRS)}


def make_history(*, linked, n_consumers=300):
    """Generate orders. If `linked`, most cups come with saucers, and no basket has both brands."""
    rng = np.random.default_rng(0)
    rows = []
    for day in range(60):
        for consumer in rng.choice(n_consumers, 70, replace=False):
            basket = [f"other{item}" for item in np.flatnonzero(rng.random(60) < 0.05)]
            for cup, saucer in COMPLEMENTS.items():
                has_cup = rng.random() < 0.1
                has_saucer = has_cup if linked and rng.random() < 0.8 else rng.random() < 0.1
                basket += [cup] * has_cup + [saucer] * has_saucer
            for brand, generic in SUBSTITUTES.items():
                first = rng.random()
                second = 1 - first if linked else rng.random()
                basket += [brand] * (first < 0.15) + [generic] * (second < 0.15)
            rows += [(str(consumer), item, START + timedelta(day), 5.0) for item in basket]
    return market.import_history(
        pl.DataFrame(rows, ["user", "item", "date", "price"], orient="row")
    )


@pytest.fixture(scope="module")
def history():
    return make_history(linked=True)


@pytest.fixture(scope="module")
def shop(history):
    return market.load_scenario(market.fit(history), {"steps": 40})


def get_labeled_sales(log):
    sales = log.purchases.filter(pl.col("step") > 0)
    return sales.with_columns(log.items["label"].gather(sales["item"]))


def compute_conditional_share(log, pairs):
    """Return the share of the baskets with a key of `pairs` that also hold its value."""
    sales = get_labeled_sales(log)
    partners = sales.with_columns(pl.col("label").replace_strict(pairs, default=None))
    partners = partners.drop_nulls("label")
    return len(partners.join(sales, [*VISIT_KEY, "label"], "semi")) / len(partners)


class Partner(Scorer):
    """Offers only the partner of the page's item."""

    fallback = False

    def __init__(self, pairs):
        self.pairs = pairs

    def score(self, history, consumers, rng):
        labels = history.item_labels
        partners = [self.pairs.get(label, "") for label in labels[history.context[consumers]]]
        return np.where(labels == np.array(partners, object)[:, None], 1.0, np.nan)


@pytest.mark.xdist_group("baskets")
@pytest.mark.parametrize("model", ["factors", "neighbors"])
def test_simulated_baskets_have_the_real_pairs_shares_and_sizes(history, shop, model):
    log = market.run(shop, "none", values={"taste.model": model})
    real_share = compute_conditional_share(history, COMPLEMENTS)
    assert compute_conditional_share(log, COMPLEMENTS) == pytest.approx(real_share, rel=0.2)
    assert compute_conditional_share(log, SUBSTITUTES) < 0.02

    real, simulated = (get_labeled_sales(source) for source in (history, log))
    for prefix in "cup", "saucer", "brand", "generic":
        real_sales, sales = (
            rows["label"].str.starts_with(prefix).mean() for rows in (real, simulated)
        )
        assert sales == pytest.approx(real_sales, rel=0.1)
    assert len(simulated) / len(log.visits) == pytest.approx(
        len(real) / len(history.visits), rel=0.05
    )
    assert simulated.n_unique(VISIT_KEY) == len(log.visits)


def test_complements_are_fitted_if_few_consumers_return():
    history = make_history(linked=True, n_consumers=100_000)
    dataset = read_dataset(history)
    fit_result = calibrate_market(dataset, fit_level(dataset, 20), 20, with_neighbors=False)
    log = market.run(build_unsaved_scenario(fit_result, 20, "shop"), "none")
    real_share = compute_conditional_share(history, COMPLEMENTS)
    assert compute_conditional_share(log, COMPLEMENTS) == pytest.approx(real_share, rel=0.2)


@pytest.mark.xdist_group("baskets")
def test_check_reports_copurchases_and_hit_rates(shop):
    measures = dict(market.fit_check(shop).measures.select("measure", "within").rows())
    assert measures["nearest co-purchases in the basket"]
    assert measures["hit rate of popular"]
    assert measures["hit rate of user-cf"]


@pytest.mark.xdist_group("baskets")
def test_complement_adds_to_basket_and_substitute_takes_the_viewed_sale(shop):
    overrides = {"site.strategy": "none", "site.placement": "product", "site.product.slate": 1}
    overrides |= {"steps": 80, "consumers.choice.influence": 1, "consumers.choice.attention": 2}

    def measure_effects(pairs):
        """Return the purchases added, and the viewed items lost, for each accepted offer."""
        log = market.run(shop, Partner(pairs), values=overrides)
        sales = get_labeled_sales(log)
        accepted = log.impressions.join(sales.filter("prompted"), [*VISIT_KEY, "item"], "semi")
        lost = accepted.with_columns(item="context").join(sales, [*VISIT_KEY, "item"], "anti")
        assert len(accepted) > 100
        added = len(sales) - log.visits["purchases_without_slate"].sum()
        return added / len(accepted), len(lost) / len(accepted)

    added, lost = measure_effects(COMPLEMENTS)
    assert added > 0.5
    assert lost == 0
    added, lost = measure_effects(SUBSTITUTES)
    assert added < 0.35
    assert lost > 0.65


@pytest.mark.xdist_group("baskets")
def test_cart_rewards_complements_of_the_basket(shop):
    overrides = {"site.strategy": "none", "site.placement": "cart", "site.cart.slate": 1}
    cups_and_saucers = {}
    for strategy in "oracle", "random":
        log = market.run(shop, strategy, values=overrides)
        cups_and_saucers[strategy] = compute_conditional_share(log, COMPLEMENTS)
    assert cups_and_saucers["oracle"] > cups_and_saucers["random"] + 0.03


@pytest.mark.xdist_group("baskets")
@pytest.mark.parametrize("pages", [{}, {"site.cart.slate": 2}])
def test_complementarity_is_an_assumption_only_with_later_pages(shop, pages):
    study = market.compare(shop, ["popular"], seeds=2, values=pages | {"steps": 2}, jobs=1)
    assert ("complementarity" in study.verdict) == bool(pages)


def test_group_of_complements_has_its_real_copurchases():
    rng = np.random.default_rng(0)
    rows = []
    for day in range(60):
        for consumer in rng.choice(300, 70, replace=False):
            probabilities = np.where(np.arange(240) // 12 == rng.integers(20), 0.4, 0.01)
            items = np.flatnonzero(rng.random(240) < probabilities)
            rows += [(str(consumer), f"i{item}", START + timedelta(day)) for item in items]
    history = market.import_history(pl.DataFrame(rows, ["user", "item", "date"], orient="row"))
    measures = market.fit_check(market.fit(history)).measures
    row = measures.row(by_predicate=pl.col("measure").str.starts_with("nearest"), named=True)
    assert row["simulated"] == pytest.approx(row["real"], rel=0.15)


def test_independent_purchases_get_no_links_in_their_baskets():
    history = make_history(linked=False)
    assert find_substitutes(get_baskets(read_dataset(history))).nnz == 0
    log = market.run(market.fit(history), "none", values={"steps": 40})
    for pairs in COMPLEMENTS, SUBSTITUTES:
        real_share = compute_conditional_share(history, pairs)
        assert compute_conditional_share(log, pairs) == pytest.approx(real_share, abs=0.04)
