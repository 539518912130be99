"""Product pages and carts, and the sessions that strategies see on them."""

import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from polars.testing import assert_frame_equal

import market
from market.simulation.offer_pages import MAX_PRODUCT_PAGES
from strategies import Scorer
from tests.generators import FITTED_PATH, scenarios, seeds
from tests.support import assert_same_events, get_metric_series

VISIT_KEY = ["step", "consumer"]
PAGES = {"site.product.slate": 3, "site.cart.slate": 2}
SHOP = {
    "steps": 3,
    "consumers.count": 400,
    "items.count": 200,
    "consumers.basket": 6,
    "consumers.purchase_probability": 0.9,
    "consumers.choice.influence": 1,
    "dynamics": {},
}
CLICK_SHOP = {"steps": 3, "consumers.count": 600, "items.count": 100, "consumers.basket": 2}
MARKETS = {
    "logit": ("living-shop", SHOP | PAGES),
    "logit with clicks": ("living-shop", SHOP | PAGES | {"consumers.choice.conversion": 0.5}),
    "clicks": ("storefront", CLICK_SHOP | PAGES | {"site.product.strategy": None}),
    "fitted": (FITTED_PATH, PAGES | {"consumers.choice.attention": 0.5}),
}
each_market = pytest.mark.parametrize(("scenario", "overrides"), MARKETS.values(), ids=MARKETS)


def get_sales(log):
    return log.purchases.filter(pl.col("step") > 0)


def get_totals_by_placement(log, metric):
    rows = market.metrics(log, metric, by="placement").filter(segment="all")
    return dict(rows.select("placement", "value").rows())


class SessionRecorder(Scorer):
    """Serves random slates, and keeps every session by step, consumer and page."""

    def __init__(self):
        self.sessions = {}

    def score(self, history, consumers, rng):
        session = history.get_session(consumers)
        for row, consumer in enumerate(consumers.tolist()):
            pages = self.sessions.setdefault((history.step, consumer), [])
            pages.append([items[row][items[row] >= 0].tolist() for items in session])
        return rng.random((len(consumers), history.n_items))


@pytest.mark.parametrize("scenario", ["living-shop", FITTED_PATH])
def test_pages_without_slates_change_no_purchase(scenario):
    overrides = SHOP if scenario == "living-shop" else {}
    with_pages, without = (
        get_sales(market.run(scenario, "none", values=overrides | pages)) for pages in (PAGES, {})
    )
    assert with_pages["page"].max() > 2
    assert_frame_equal(with_pages.drop("page"), without.drop("page"))


def test_shopper_opens_pages_of_picks_and_then_the_cart():
    log = market.run(
        "living-shop", "random", values=SHOP | PAGES | {"consumers.choice.influence": 0}
    )
    baskets = get_sales(log).group_by(VISIT_KEY).agg("item", size=pl.len())
    visits = log.visits.join(baskets, VISIT_KEY, "left").fill_null(0)
    has_cart = visits["size"] > 0
    assert (visits["reached_cart"] == has_cart).all()
    assert (visits["pages"] == 1 + visits["size"].clip(0, MAX_PRODUCT_PAGES) + has_cart).all()
    assert visits["size"].max() > MAX_PRODUCT_PAGES

    impressions = log.impressions.join(visits, VISIT_KEY, suffix="s")
    product_pages = impressions.filter(placement="product")
    assert product_pages.select(pl.col("context").is_in("items").all()).item()
    carts = impressions.filter(placement="cart")
    assert (carts["page"] == carts["pages"]).all()
    assert carts["rank"].max() == 2
    assert not carts.select(pl.col("item").is_in("items").any()).item()


@each_market
def test_sessions_equal_those_rebuilt_from_the_log(scenario, overrides):
    simulation = market.Simulation(scenario, SessionRecorder(), values=overrides | {"steps": 2})
    log = simulation.run()
    tables = log.impressions, log.impressions.filter("clicked"), get_sales(log)
    events = [table.partition_by(VISIT_KEY, as_dict=True) for table in tables]
    sessions = simulation.strategy.sessions
    assert sum(map(len, sessions.values())) == log.visits["pages"].sum() > len(log.visits)
    for visit, pages in list(sessions.items())[:60]:
        rows = [
            by_visit[visit].select("page", "item").rows() if visit in by_visit else []
            for by_visit in events
        ]
        for page_number, session in enumerate(pages, 1):
            assert session == [
                [item for page, item in field if page < page_number] for field in rows
            ]


@each_market
@pytest.mark.slow
def test_fork_in_any_round_continues_like_the_original(scenario, overrides):
    simulation = market.Simulation(scenario, SessionRecorder(), values=overrides | {"steps": 2})
    simulation.run(until=1)
    copies = {}
    while requests := simulation.requests():
        copies[requests.placement] = simulation.fork(), pickle.loads(pickle.dumps(simulation))
        simulation.answer()
    assert list(copies) == ["home", "product", "cart"]
    for copy in (copy for pair in copies.values() for copy in pair):
        assert_same_events(copy.run(), simulation.log)
        assert copy.strategy.sessions == simulation.strategy.sessions


@given(scenarios, seeds)
def test_caused_sales_of_placements_sum_to_the_total(scenario, seed):
    log = market.run(scenario, seed=seed)
    for metric in "caused_purchases", "caused_revenue":
        if log.visits[f"{metric.removeprefix('caused_')}_without_slate"].count():
            total = sum(filter(None, get_metric_series(log, metric)))
            parts = get_totals_by_placement(log, metric)
            assert sum(filter(None, parts.values())) == pytest.approx(total, abs=1e-6)


@each_market
def test_caused_revenue_of_cart_equals_its_paired_effect(scenario, overrides):
    with_cart, without = (
        market.run(scenario, "random", values=overrides | {"steps": 1, "site.cart.strategy": spec})
        for spec in ("oracle", "none")
    )
    effect = get_metric_series(with_cart, "revenue")[0] - get_metric_series(without, "revenue")[0]
    assert get_totals_by_placement(with_cart, "caused_revenue")["cart"] == pytest.approx(effect)
    assert effect > 0 or scenario == FITTED_PATH  # which has few visitors


def test_caused_revenue_of_product_pages_equals_their_paired_effect():
    overrides = SHOP | {"steps": 1, "site.product.slate": 3}
    with_pages, without = (
        market.run("living-shop", "random", values=overrides | {"site.product.strategy": spec})
        for spec in ("oracle", "none")
    )
    parts = get_totals_by_placement(with_pages, "caused_revenue")
    assert parts["home"] == pytest.approx(get_metric_series(without, "caused_revenue")[0])
    assert parts["product"] > 0


def test_repeating_an_offer_on_later_pages_adds_nothing():
    overrides = SHOP | {"steps": 1, "site.slate": 1, "consumers.choice.displacement": 0}
    overrides["consumers.choice.selectivity"] = 0

    class First(Scorer):
        def score(self, history, consumers, rng):
            return np.where(np.arange(history.n_items) == 0, 1.0, np.nan)

        fallback = False

    once, repeated = (
        get_sales(market.run("living-shop", First(), values=overrides | pages)).filter("prompted")
        for pages in ({}, PAGES)
    )
    assert len(once) == len(repeated) > 10


class SameCategory(Scorer):
    """Offers items of the category of the page's item, or of the next category."""

    fallback = False

    def __init__(self, offset=0):
        self.offset = offset

    def score(self, history, consumers, rng):
        categories = history.attributes["category"]
        target = (categories[history.context[consumers]] + self.offset) % (categories.max() + 1)
        return np.where(categories == target[:, None], 1.0, np.nan)


def test_substitute_mostly_takes_the_sale_of_the_viewed_item():
    overrides = {
        "steps": 1,
        "items": {"count": 200, "price": 10.0, "price_spread": 0.1, "public_categories": True},
        "consumers": {"count": 5000, "basket": 5, "choice": {"kind": "logit", "selectivity": 0}},
        "site": {"strategy": "none", "placement": "product", "product": {"slate": 1}},
    }

    def get_loss_share(offset):
        log = market.run("umeda2009-2", SameCategory(offset), values=overrides)
        sales = get_sales(log)
        pages = log.impressions.join(sales.filter("prompted"), [*VISIT_KEY, "page", "item"])
        kept = pages.join(
            sales, how="semi", left_on=[*VISIT_KEY, "context"], right_on=[*VISIT_KEY, "item"]
        )
        assert len(pages) > 200
        return 1 - len(kept) / len(pages)

    assert get_loss_share(0) == pytest.approx(0.75, abs=0.08)
    assert get_loss_share(1) < 0.5


@pytest.mark.slow
def test_study_of_one_placement_keeps_the_other_slates(tmp_path):
    overrides = SHOP | PAGES | {"site.placement": "cart", "site.product.strategy": "similar"}
    study = market.compare(
        "living-shop", ["oracle", "random"], seeds=2, values=overrides, jobs=1, out=tmp_path
    )
    assert "on home pages and similar on product pages" in study.verdict
    caused = study.metrics(["caused_revenue"], by="placement").filter(segment="all")
    means = caused.group_by("strategy", "placement").agg(pl.col("value").mean())
    means = {(strategy, placement): value for strategy, placement, value in means.rows()}
    assert means["oracle", "cart"] > means["random", "cart"] > means["none", "cart"] == 0
    assert means["none", "home"] > 0
    assert "Caused revenue by placement" in market.report(study).read_text()


def test_run_of_one_placement_is_verified_and_labeled(tmp_path):
    overrides = SHOP | PAGES | {"site.placement": "cart"}
    log = market.run("living-shop", "none+similar@2", values=overrides, out=tmp_path)
    assert log.switches["strategy"].to_list() == ["none", "similar"]
    assert log.impressions.filter(step=1)["placement"].unique().sort().to_list() == [
        "home",
        "product",
    ]
    assert market.verify(tmp_path)


@pytest.mark.parametrize(
    ("scenario", "overrides", "message"),
    [
        ("yamashita2009", {"site.cart.slate": 2}, "site.cart needs visitors who can decline"),
        ("living-shop", {"site.placement": "cart"}, "set site.cart.slate"),
        (FITTED_PATH, {"consumers.choice.kind": "clicks"}, 'cannot be "clicks" in a fitted'),
        (FITTED_PATH, {"consumers.choice": {"kind": "logit"}}, "would lose its fitted keys"),
        (
            FITTED_PATH,
            {"consumers.segments.new.choice": {"kind": "logit", "influence": 0.1}},
            "segments.new.choice would lose",
        ),
        (FITTED_PATH, {"taste.kind": "vector"}, "taste cannot be replaced"),
    ],
)
def test_unsupported_overrides_are_rejected(scenario, overrides, message):
    with pytest.raises(market.InputError, match=message):
        market.run(scenario, values=overrides)
