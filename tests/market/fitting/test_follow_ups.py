"""Follow-up purchases: their estimate from a history, and their effect in a fitted run."""

import pickle
from functools import cache

import attrs
import numpy as np
import polars as pl
import pytest
from scipy import sparse

import market
from market.fitting.dataset import read_dataset
from market.fitting.follow_ups import fit_follow_ups
from market.model.fitted.affinity import ItemWeights
from market.model.fitted.follow_ups import LastBaskets
from market.model.fitted.storage import compute_digest, read_parameters, serialize_arrays, to_arrays
from tests.market.fitting.histories import get_run_purchases, to_export
from tests.support import assert_same_events

N_ITEMS = 60
PLANTED_LINKS = {0: 10, 1: 11, 2: 12, 3: 13}


def generate_history(seed, odds_ratio=1, *, is_seasonal=False, n_steps=50):
    """Generate 400 consumers with strong tastes. Under seasons, each item has a short peak."""
    rng = np.random.default_rng(seed)
    tastes = np.exp(rng.normal(0, 0.6, (400, 3)) @ rng.normal(size=(3, N_ITEMS)))
    peaks = rng.uniform(0, n_steps, N_ITEMS)
    link_factors = np.ones(tastes.shape)
    rows = []
    for step in range(n_steps):
        season = 0.05 + np.exp(-(((step - peaks) / 3) ** 2)) if is_seasonal else 1
        for consumer in np.flatnonzero(rng.random(400) < 0.3):
            odds = tastes[consumer] * season * link_factors[consumer]
            basket = rng.choice(N_ITEMS, min(8, rng.geometric(0.5)), False, odds / odds.sum())
            link_factors[consumer] = 1
            targets = [PLANTED_LINKS[item] for item in basket if item in PLANTED_LINKS]
            link_factors[consumer, targets] = odds_ratio
            rows += [(step, consumer, item, None) for item in basket]
    return market.import_history(to_export(rows).drop("rating"))


def get_links(dataset):
    """Return the odds ratio of each fitted link, by the generator's item numbers."""
    links = fit_follow_ups(dataset).links
    numbers = np.array([int(label[1:]) for label in dataset.item_labels])
    sources = numbers.repeat(np.diff(links.indptr))
    pairs = zip(sources.tolist(), numbers[links.indices].tolist(), strict=True)
    return dict(zip(pairs, np.exp(links.weights), strict=True))


def compute_follow_up_rate(log, links):
    """Return the share of the purchases of a source in `links` whose next visit has its target."""
    labels = log.items["label"]
    purchases = get_run_purchases(log).select(
        "consumer",
        item=pl.lit(labels).gather(pl.col("item")),
        visit=pl.col("step").rank("dense").over("consumer"),
    )
    targets = {f"i{source}": f"i{target}" for source, target in links.items()}
    expected = purchases.filter(
        pl.col("item").is_in(targets), pl.col("visit") < pl.col("visit").max().over("consumer")
    ).with_columns(pl.col("item").replace(targets), pl.col("visit") + 1)
    return len(expected.join(purchases, ["consumer", "item", "visit"], "semi")) / len(expected)


@cache
def fit_planted_history():
    history = generate_history(0, odds_ratio=20)
    return history, market.fit(history)


def remove_follow_ups(scenario):
    parameters = attrs.evolve(scenario.fitted.parameters, follow_ups=None)
    return attrs.evolve(scenario, taste=attrs.evolve(scenario.taste, loaded_parameters=parameters))


@pytest.mark.parametrize("is_seasonal", [False, True])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_history_without_order_has_no_links(seed, is_seasonal):
    assert fit_follow_ups(read_dataset(generate_history(seed, is_seasonal=is_seasonal))) is None


def test_item_that_is_often_bought_alone_follows_no_item():
    rng = np.random.default_rng(0)
    rows = []
    for step, consumer in np.ndindex(20, 200):
        is_alone = rng.random() < 0.3
        basket = [0] if is_alone else 1 + rng.choice(N_ITEMS, rng.integers(4, 16), replace=False)
        rows += [(step, consumer, item, None) for item in basket]
    history = market.import_history(to_export(rows).drop("rating"))
    assert fit_follow_ups(read_dataset(history)) is None


def test_planted_links_are_strongest_and_have_their_size():
    links = get_links(read_dataset(generate_history(0, odds_ratio=20)))
    strongest = sorted(links, key=links.get)[-len(PLANTED_LINKS) :]
    assert dict(strongest) == PLANTED_LINKS
    assert 10 < np.median([links[pair] for pair in strongest]) < 40


@pytest.mark.slow
def test_fitted_run_keeps_follow_up_rate_and_item_shares():
    history, scenario = fit_planted_history()
    logs = [
        market.run(variant, "none", values={"steps": 100})
        for variant in (scenario, remove_follow_ups(scenario))
    ]
    real_rate = compute_follow_up_rate(history, PLANTED_LINKS)
    rate, rate_without_links = (compute_follow_up_rate(log, PLANTED_LINKS) for log in logs)
    assert rate == pytest.approx(real_rate, rel=0.25)
    assert rate_without_links < real_rate / 3

    is_target = logs[0].items["label"].is_in([f"i{item}" for item in PLANTED_LINKS.values()])
    shares = [is_target.gather(get_run_purchases(log)["item"]).mean() for log in logs]
    assert shares[0] == pytest.approx(shares[1], rel=0.1)


@pytest.mark.slow
def test_fitted_follow_ups_survive_fork_and_pickle():
    _, scenario = fit_planted_history()
    overrides = {"steps": 6, "dynamics.boredom": {}}
    simulation = market.Simulation(scenario, "markov", values=overrides)
    simulation.run(until=3)
    expected = market.run(scenario, "markov", values=overrides)
    for copy in simulation.fork(), pickle.loads(pickle.dumps(simulation)), simulation:
        assert_same_events(copy.run(), expected)


@pytest.mark.slow
def test_run_starts_from_last_basket_of_history():
    _, scenario = fit_planted_history()
    simulation = market.Simulation(scenario, values={"consumers.count": 200})
    preferences = simulation.world.preferences
    without_follow_ups = market.Simulation(
        remove_follow_ups(scenario), values={"consumers.count": 200}
    )
    base = without_follow_ups.world.preferences
    history = simulation.history
    links = scenario.fitted.parameters.follow_ups.links
    items = np.arange(N_ITEMS)[None, :]
    offsets = scenario.fitted.parameters.follow_ups.offsets[:-1]
    for consumer in np.unique(history.consumers)[:, None, None]:
        is_same_consumer = history.consumers == consumer.item()
        basket = history.items[
            is_same_consumer & (history.steps == history.steps[is_same_consumer].max())
        ]
        effects = preferences.appeal(consumer, items) - base.appeal(consumer, items)
        arguments = consumer, items, base.utility(consumer, items), np.ones((1, 1))
        assert preferences.interest(*arguments) - base.interest(*arguments) == pytest.approx(
            effects
        )
        expected = links.get_weights(basket[:, None], items).max(axis=0) + offsets
        assert effects[0] == pytest.approx(expected)


def test_last_basket_adds_largest_link():
    links = ItemWeights.from_matrix(sparse.csr_array([[0, 1.0, 2], [0, 0, 3], [4, 0, 0]]))
    baskets = LastBaskets(links, n_consumers=3)
    baskets.replace_baskets(np.array([0, 1]), np.array([2, 2]))
    baskets.replace_baskets(np.array([1, 1, 1]), np.array([0, 1, 4]))  # 3 and 4 are new items
    consumers = np.array([[1], [2], [0]])
    expected = np.array([[0, 1, 3, 0, 0], [0, 0, 0, 0, 0], [4, 0, 0, 0, 0]])
    for items in np.arange(5)[None, :], np.array([[2, 1], [2, 1], [0, 4]]):
        effects = np.zeros((3, items.shape[1]))
        baskets.add_effects(effects, consumers, items)
        assert (effects == np.take_along_axis(expected, items, axis=1)).all()


@pytest.mark.slow
def test_items_that_a_run_adds_get_the_last_offset():
    _, scenario = fit_planted_history()
    with_effects, without_effects = (
        market.Simulation(variant, values={"items.count": N_ITEMS + 2}).world.preferences
        for variant in (scenario, remove_follow_ups(scenario))
    )
    pairs = np.array([0, 1]), np.array([N_ITEMS, N_ITEMS + 1])
    expected = scenario.fitted.parameters.follow_ups.offsets[-1]
    assert with_effects.appeal(*pairs) - without_effects.appeal(*pairs) == pytest.approx(expected)


def test_saved_follow_ups_are_read_and_validated(tmp_path):
    def save_and_read(parameters):
        arrays = to_arrays(parameters)
        (tmp_path / "shop.npz").write_bytes(serialize_arrays(arrays))
        return read_parameters(tmp_path / "shop.npz", compute_digest(arrays))

    parameters = fit_planted_history()[1].fitted.parameters
    follow_ups = parameters.follow_ups
    np.testing.assert_equal(
        attrs.asdict(save_and_read(parameters).follow_ups), attrs.asdict(follow_ups)
    )
    links = attrs.evolve(follow_ups.links, indices=follow_ups.links.indices + N_ITEMS)
    with pytest.raises(market.InputError, match="is damaged"):
        save_and_read(attrs.evolve(parameters, follow_ups=attrs.evolve(follow_ups, links=links)))


@pytest.mark.slow
def test_links_in_sessions_run_connect_successive_kinds():
    simulation = market.Simulation("sessions", "none")
    dataset = read_dataset(simulation.run())
    links = fit_follow_ups(dataset).links
    kinds = simulation.world.preferences.item_kinds[np.array(dataset.item_labels, int)]
    counts = np.zeros((kinds.max() + 1,) * 2)
    np.add.at(counts, (kinds.repeat(np.diff(links.indptr)), kinds[links.indices]), links.weights)
    same_kind_weight = counts.trace()
    np.fill_diagonal(counts, 0)
    # An intent persists or moves to one successor, which would cover a tenth of random links.
    assert same_kind_weight + counts.max(axis=1).sum() > 0.7 * links.weights.sum()
