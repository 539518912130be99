"""Calibrating the terms of the logit on samples of the table of visitors by items.

The terms are the weight of utility, the effects of a previous purchase, each item's appeal, and
each consumer's price preference.
"""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
from scipy import sparse

from market.fitting.activity import VisitorForecast
from market.fitting.dataset import build_history, get_purchases
from market.fitting.preferences import sample_baskets
from market.fitting.spending import Spending
from market.fitting.splitting import TrainTestSplit
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.interest import UtilityModel
from market.model.fitted.parameters import rescale_probabilities
from strategies._kernels import jit_cached
from strategies._utils.arrays import Array, Floats, Ints

MAX_ITERATIONS = 25
CONVERGENCE_TOLERANCE = 0.01
MAX_TASTE_WEIGHT = 50.0
MAX_REPEAT_EFFECT = 10.0  # in magnitude; it is negative if utility alone gives too many repeats
N_UTILITY_SAMPLES = 50_000

PURCHASE_VALUE_CV = 1.5  # the assumed coefficient of variation of a purchase's value
PRICE_PREFERENCE_STD = 0.5  # of the prior

# The size of a `_PairSample`.
MIN_VISITORS = 100
MAX_VISITORS = 4000
MAX_PURCHASED_PAIRS = 2_000_000
MIN_SAMPLED_PAIRS = 1_000_000
MIN_SAMPLED_PAIRS_PER_ITEM = 40


class RepeatPurchaseEffects(NamedTuple):
    """The log odds that a previous purchase of an item adds."""

    prior: float = 0.0  # for a purchase in the history
    new: float = 0.0  # for a first purchase after it

    def get_odds_ratios(self, statuses: Ints) -> Floats:
        """Return the factor on the odds for each `_PairStatus`."""
        return np.exp([0, self.prior, self.new, 0])[statuses]


class AppealFit(NamedTuple):
    """The result of `fit_appeal`.

    Attributes:
        appeal: The intercept of each real and new item.
        price_preference: `(n_consumers,)`.
        purchase_utilities: The utilities of a sample of the forecast purchases of real items.
    """

    appeal: Floats
    price_preference: Floats
    purchase_utilities: Floats


def fit_taste_weight(
    utility_model: UtilityModel, split: TrainTestSplit, rng: np.random.Generator, *, repeats: bool
) -> float:
    """Fit the coefficient of utility to test baskets, by Newton's method.

    Each visit and each item has a fixed effect, and a previous purchase has a coefficient, so only
    the match between consumers and items identifies the result.

    Args:
        utility_model: A model that was fitted to `split.train`.
        split: The train and test sets.
        rng: The generator for sampling baskets.
        repeats: Whether a consumer can buy an item again.
    """
    train = split.train
    test = split.warm_test
    if not len(test):
        return 0.0
    consumers, baskets = sample_baskets(test, rng)
    items = np.unique(baskets.indices).astype(np.int64)
    is_chosen = baskets[:, items].astype(bool).toarray()
    utility = utility_model.predict(consumers[:, None], items[None, :])
    history = build_history(train.select_rows(np.isin(train.consumers, consumers)))
    is_repeat = ~history.eligibility.mask(consumers)[:, items]
    is_eligible = repeats | ~is_repeat | is_chosen

    # Each of these has an entry for utility and one for a repeat.
    features = np.array([utility, is_repeat], np.float32)
    lower_bounds = np.array([0.0, -MAX_REPEAT_EFFECT])
    upper_bounds = np.array([MAX_TASTE_WEIGHT, MAX_REPEAT_EFFECT])
    max_update = np.array([4.0, 1.0])
    prior_precision = np.array([0.01, 0.1])
    weights = np.zeros(2)

    fixed_effects = _FixedEffects(is_chosen.sum(axis=1), is_chosen.sum(axis=0))
    for _ in range(MAX_ITERATIONS):
        odds = np.exp(np.tensordot(weights.astype(np.float32), features, 1))
        odds[~is_eligible] = 0
        probability = fixed_effects.fit(odds, n_iterations=2)
        for axis in 0, 1:  # partial the fixed effects out of the features
            weighted_sums = (features * probability).sum(axis + 1, keepdims=True)
            features -= weighted_sums / (probability.sum(axis, keepdims=True) + 1e-20)
        design = features.reshape(2, -1)
        gradient = design @ (is_chosen - probability).ravel() - prior_precision * weights
        hessian = (design * probability.ravel()) @ design.T + np.diag(prior_precision)
        update = np.linalg.solve(hessian, gradient).clip(-max_update, max_update)
        previous_weights = weights
        weights = (weights + update).clip(lower_bounds, upper_bounds)
        if np.abs(weights - previous_weights).max() < CONVERGENCE_TOLERANCE:
            break
    return float(weights[0])


def fit_repeat_effects(
    utility_model: UtilityModel,
    taste_weight: float,
    split: TrainTestSplit,
    shares: Floats,
    basket_dispersion: float,
    rng: np.random.Generator,
) -> RepeatPurchaseEffects:
    """Fit the effects so that the test visits have the real expected number of repeat purchases.

    Args:
        utility_model: A model that was fitted to `split.train`.
        taste_weight: The coefficient of utility.
        split: The train and test sets.
        shares: The forecast share of sales of each item of `split.train`.
        basket_dispersion: That of the `Activity`.
        rng: The generator for the sample.
    """
    test = split.warm_test
    if not len(test):
        return RepeatPurchaseEffects()
    visits, statuses = _sample_test_visits(split.train, test, rng)
    pairs = _PairSample(statuses, shares, basket_dispersion, rng)
    odds, _ = pairs.compute_odds(utility_model, visits["consumer"].to_numpy(), taste_weight)
    odds *= shares[pairs.items]
    basket_sizes = pairs.limit_basket_sizes(odds, visits["mean_size"].to_numpy())

    n_prior, n_new, n_purchases = visits.select("prior_repeats", "new_repeats", "size").sum().row(0)
    observed = np.array([n_purchases - n_prior - n_new, n_prior, n_new], float)  # by status
    effects = np.zeros(2)
    visit_counts = np.ones(len(visits))
    for _ in range(MAX_ITERATIONS):
        pairs.match_shares(odds, pairs.match_basket_sizes(odds, basket_sizes), visit_counts, shares)
        purchases = pairs.match_basket_sizes(odds, basket_sizes)
        expected = np.bincount(pairs.statuses, purchases, len(observed))
        log_ratios = np.log((observed + 1) / (expected * observed.sum() / expected.sum() + 1))
        repeat_log_ratios = log_ratios[[_PairStatus.PRIOR_PURCHASE, _PairStatus.NEW_PURCHASE]]
        targets = effects + repeat_log_ratios - log_ratios[_PairStatus.NOT_PURCHASED]
        update = targets.clip(-MAX_REPEAT_EFFECT, MAX_REPEAT_EFFECT) - effects
        effects += update
        odds *= RepeatPurchaseEffects(*update).get_odds_ratios(pairs.statuses)
        if np.abs(update).max() < CONVERGENCE_TOLERANCE:
            break
    return RepeatPurchaseEffects(*effects.tolist())


def fit_appeal(
    utility_model: UtilityModel,
    dataset: InteractionDataset,
    *,
    taste_weight: float,
    repeat_effects: RepeatPurchaseEffects | None,
    visitors: VisitorForecast,
    spending: Spending,
    item_template_ids: Ints,
    shares: Floats,
    rng: np.random.Generator,
) -> AppealFit:
    """Fit the terms that give each item its forecast share and each consumer their spending.

    Args:
        utility_model: A model that was fitted to `dataset`.
        dataset: The history.
        taste_weight: The coefficient of utility.
        repeat_effects: None if a consumer cannot buy an item again.
        visitors: The forecast visits.
        spending: The target mean value of each consumer's purchases.
        item_template_ids: The ids of the real items, and then the templates of new items.
        shares: The target share of sales for each of `item_template_ids`.
        rng: The generator for the samples.
    """
    is_purchased = _build_purchase_matrix(dataset, len(item_template_ids))
    demand = visitors.visits * visitors.basket_sizes
    n_sampled = _choose_sample_size(is_purchased, visitors.template_ids, demand)
    inclusion_probability = rescale_probabilities(demand, min(1, n_sampled / len(demand)))
    _, sample = _sample_systematically(inclusion_probability, rng.random(1))
    consumers = visitors.template_ids[sample]
    visit_counts = visitors.visits[sample] / inclusion_probability[sample]
    statuses = np.where(
        visitors.is_new[sample], _PairStatus.TEMPLATE_PURCHASE, _PairStatus.PRIOR_PURCHASE
    )
    pair_statuses = sparse.csr_array(is_purchased[consumers] * statuses[:, None])
    pairs = _PairSample(pair_statuses, shares, visitors.basket_dispersion, rng)

    odds, utility = pairs.compute_odds(utility_model, consumers, taste_weight, item_template_ids)
    if repeat_effects is None:
        odds_ratios = np.where(pairs.statuses == _PairStatus.PRIOR_PURCHASE, 0.0, 1.0)
    else:
        odds_ratios = repeat_effects.get_odds_ratios(pairs.statuses)
    odds *= shares[pairs.items] * odds_ratios
    basket_sizes = pairs.limit_basket_sizes(odds, visitors.basket_sizes[sample])
    price_preference = _PricePreferenceSolver(
        dataset, spending, pairs, consumers, visit_counts, item_template_ids
    )
    update_purchases = partial(pairs.match_basket_sizes, odds, basket_sizes)
    corrections = np.zeros(len(shares))
    for _ in range(12):
        corrections += np.log(pairs.match_shares(odds, update_purchases(), visit_counts, shares))
        price_preference.update(odds, update_purchases(), preserve_revenue=True)
    for _ in range(3):  # spending predicts total revenue better than the shares do
        price_preference.update(odds, update_purchases(), preserve_revenue=False)
    sales = update_purchases() * pairs.repeat_by_visitor(visit_counts)
    real_sales = np.where(pairs.items < dataset.n_items, sales + 1e-300, 0)
    # Without the clip, an item that all sampled visitors already have would get unbounded appeal.
    return AppealFit(
        appeal=np.log(shares) + (corrections - np.median(corrections)).clip(-8, 5),
        price_preference=price_preference.values,
        purchase_utilities=rng.choice(utility, N_UTILITY_SAMPLES, p=real_sales / real_sales.sum()),
    )


class _PairStatus(IntEnum):
    """Whether a visitor has bought an item."""

    NOT_PURCHASED = 0
    PRIOR_PURCHASE = 1  # in the history
    NEW_PURCHASE = 2  # after the history
    TEMPLATE_PURCHASE = 3  # by the template of a newcomer


class _PairSample:
    """An importance sample of the pairs of visitors and items.

    Purchased pairs are few and have the highest odds, so all are included. The others are sampled
    and weighted by their inverse probability, so the cost scales with the size of the history.
    The pairs are sorted by visitor, and every visitor has at least one.
    """

    def __init__(
        self,
        statuses: "sparse.csr_array[np.int64]",
        shares: Floats,
        basket_dispersion: float,
        rng: np.random.Generator,
    ) -> None:
        """Sample from `statuses`, a matrix of `_PairStatus` of shape `(n_visitors, n_items)`."""
        n_visitors, n_items = self._shape = statuses.shape
        self._curvature = (1 - basket_dispersion) / 2
        n_pairs = max(MIN_SAMPLED_PAIRS, MIN_SAMPLED_PAIRS_PER_ITEM * n_items)
        probability = np.minimum(1, n_pairs / n_visitors * (shares + 1 / n_items) / 2)
        rows, items = _sample_systematically(probability, rng.random(n_visitors))
        # The marker keeps a sampled pair in the sparse sum, and the modulo removes it again.
        marker = len(_PairStatus)
        sampled = sparse.csr_array((np.full(len(rows), marker), (rows, items)), statuses.shape)
        union = statuses + sampled
        self._offsets = union.indptr.astype(np.int64)
        self.items = union.indices.astype(np.int64)
        self.statuses = union.data % marker
        is_sampled = self.statuses == _PairStatus.NOT_PURCHASED
        self._weights = np.where(is_sampled, 1 / probability[self.items], 1)

    def compute_odds(
        self,
        utility_model: UtilityModel,
        consumers: Ints,
        taste_weight: float,
        item_template_ids: Ints | None = None,
    ) -> tuple[Floats, Floats]:
        """Return each pair's `exp(taste_weight * utility)`, up to a factor, and its utility."""
        consumers = self.repeat_by_visitor(consumers)
        utility = utility_model.predict(consumers, self.items, item_template_ids)
        return np.exp((taste_weight * (utility - utility.max())).clip(-60)), utility

    def limit_basket_sizes(self, odds: Floats, basket_sizes: Floats) -> Floats:
        """Cap each visitor's basket size below the number of items that they can buy."""
        n_eligible = self.sum_by_visitor(np.where(odds > 0, self._weights, 0))
        return np.minimum(basket_sizes, 0.9 * n_eligible)

    def match_basket_sizes(self, odds: Floats, basket_sizes: Floats) -> Floats:
        """Scale `odds` in place toward `basket_sizes`, and return the purchases in one visit."""
        expected_sizes = self.sum_by_visitor(self._predict_purchases(odds))
        odds *= self.repeat_by_visitor(self._compute_factors(basket_sizes, expected_sizes))
        return self._predict_purchases(odds)

    def match_shares(
        self, odds: Floats, purchases: Floats, visit_counts: Floats, shares: Floats
    ) -> Floats:
        """Scale `odds` in place toward `shares` of the sales, and return the items' factors.

        The sales are each pair's `purchases` in one visit, times its visitor's `visit_counts`.
        """
        sales = visit_counts @ sparse.csr_array((purchases, self.items, self._offsets), self._shape)
        factors = self._compute_factors(shares * sales.sum(), sales)
        odds *= factors[self.items]
        return factors

    def sum_by_visitor(self, values: Floats) -> Floats:
        """Sum a value of each pair over each visitor's pairs."""
        return np.add.reduceat(values, self._offsets[:-1])

    def repeat_by_visitor(self, values: Array) -> Array:
        """Repeat a value of each visitor for each of their pairs."""
        return cast(Array, values.repeat(np.diff(self._offsets)))

    def _predict_purchases(self, odds: Floats) -> Floats:
        purchases = np.empty(len(odds))
        _write_purchases(purchases, odds, self._weights, self._curvature)
        return purchases

    @staticmethod
    def _compute_factors(target: Floats, actual: Floats) -> Floats:
        return np.where(actual > 0, target / np.maximum(actual, 1e-300), 1).clip(1e-30, 1e30)


class _FixedEffects:
    """Factors for the rows and columns of a dense float32 table of odds, of visits by items."""

    def __init__(self, basket_sizes: Any, item_sales: Any) -> None:
        self._basket_sizes = basket_sizes
        self._item_sales = item_sales
        self._visit_factors = basket_sizes.astype(np.float32)
        self._item_factors = np.float32(item_sales / item_sales.sum())

    def fit(self, odds: Any, n_iterations: int) -> Any:
        """Run iterative proportional fitting, and return the probability of each purchase."""
        for _ in range(n_iterations):
            basket_sizes = self._predict(odds).sum(axis=1)
            self._visit_factors *= self._compute_factors(self._basket_sizes, basket_sizes)
            item_sales = self._predict(odds).sum(axis=0)
            self._item_factors *= self._compute_factors(self._item_sales, item_sales)
        return self._predict(odds)

    def _predict(self, odds: Any) -> Any:
        # A basket holds an item at most once.
        return -np.expm1(odds * self._item_factors * -self._visit_factors[:, None])

    @staticmethod
    def _compute_factors(target: Any, actual: Any) -> Any:
        return np.where(actual > 0, target / np.maximum(actual, 1e-20), 1).clip(1e-6, 1e6)


class _PricePreferenceSolver:
    """Fits each consumer's price preference to the mean value of their purchases."""

    def __init__(
        self,
        dataset: InteractionDataset,
        spending: Spending,
        pairs: _PairSample,
        consumers: Ints,
        visit_counts: Floats,
        item_template_ids: Ints,
    ) -> None:
        """Take the fitted consumer and the visit count of each visitor of `pairs`."""
        quantity_model = spending.quantity_model
        self.values = np.zeros(dataset.n_consumers)
        self._spending = spending
        self._pairs = pairs
        self._consumers = consumers
        self._visit_counts = visit_counts
        items = item_template_ids[pairs.items]
        self._relative_log_price = quantity_model.compute_relative_log_price(dataset.price)[items]
        if dataset.price is not None:
            quantities = quantity_model.predict(pairs.repeat_by_visitor(consumers), items)
            self._purchase_value = dataset.price[items] * quantities

    def update(self, odds: Floats, purchases: Floats, *, preserve_revenue: bool) -> None:
        """Apply one Newton step to `values` and `odds`, given each pair's `purchases` in a visit.

        With `preserve_revenue`, the targets are rescaled to the current total revenue, and the
        prior shrinks `values` toward 0.
        """
        log_price = self._relative_log_price
        if not log_price.any():
            return
        pair_revenue = purchases * self._purchase_value
        n_purchases = self._sum_by_consumer(purchases)
        revenue = self._sum_by_consumer(pair_revenue)
        log_price_sum = self._sum_by_consumer(purchases * log_price)
        revenue_log_price_sum = self._sum_by_consumer(pair_revenue * log_price)
        target = n_purchases * self._spending.mean_value
        if preserve_revenue:
            target = target * (revenue.sum() / target.sum())
        relative_error = (target / revenue).clip(0.5, 2) - 1
        slope = (revenue_log_price_sum / revenue - log_price_sum / n_purchases).clip(0)
        variance_ratio = (PRICE_PREFERENCE_STD / PURCHASE_VALUE_CV) ** 2
        weight = self._spending.n_purchases * variance_ratio * slope
        gradient = weight * relative_error
        if preserve_revenue:
            gradient -= self.values
        update = (gradient / (weight * slope + 1)).clip(-0.5, 0.5)
        self.values += update
        odds *= np.exp(self._pairs.repeat_by_visitor(update[self._consumers]) * log_price)

    def _sum_by_consumer(self, values: Floats) -> Floats:
        totals = self._visit_counts * self._pairs.sum_by_visitor(values)
        return np.asarray(np.bincount(self._consumers, totals, len(self.values)) + 1e-300)


@jit_cached
def _write_purchases(purchases: Floats, odds: Floats, weights: Floats, curvature: float) -> None:
    """Write each pair's weighted probability of a purchase in one pass, as the arrays are long."""
    for pair in range(len(odds)):
        # A basket of geometric size holds an item with the probability `odds / (1 + odds)`. The
        # curvature corrects that to second order for a size that varies less.
        corrected_odds = odds[pair] * (1 + curvature * odds[pair])
        purchases[pair] = weights[pair] * corrected_odds / (1 + corrected_odds)


def _sample_test_visits(
    train: InteractionDataset, test: InteractionDataset, rng: np.random.Generator
) -> tuple[pl.DataFrame, "sparse.csr_array[np.int64]"]:
    """Return a sample of visits with their repeat counts, and the `_PairStatus` before each."""
    step = pl.col("step")
    is_prior_repeat = pl.col("prior_repeats")
    was_purchased_earlier = pl.col("first_step") < step
    is_purchased = _build_purchase_matrix(train, train.n_items)
    purchases = (
        get_purchases(test)
        .with_columns(
            prior_repeats=is_purchased[test.consumers, test.items] > 0,
            first_step=step.min().over("consumer", "item"),
        )
        .with_columns(new_repeats=~is_prior_repeat & was_purchased_earlier)
    )
    visits = (
        purchases.group_by("consumer", "step", maintain_order=True)
        .agg(pl.col("prior_repeats", "new_repeats").sum(), size=pl.len())
        .with_columns(mean_size=pl.col("size").mean().over("consumer"))
    )
    n_sampled = _choose_sample_size(is_purchased, visits["consumer"].to_numpy())
    visits = visits[rng.permutation(len(visits))[:n_sampled]].with_row_index("visit")

    first_purchases = purchases.filter(~is_prior_repeat, ~pl.col("new_repeats"))
    new_pairs = visits.join(first_purchases.select("consumer", "item", "first_step"), "consumer")
    new_pairs = new_pairs.filter(was_purchased_earlier)
    coordinates = new_pairs["visit"].to_numpy(), new_pairs["item"].to_numpy()
    entries = np.full(len(new_pairs), _PairStatus.NEW_PURCHASE), coordinates
    new_statuses = sparse.csr_array(entries, (len(visits), train.n_items))
    return visits, is_purchased[visits["consumer"].to_numpy()] + new_statuses


def _build_purchase_matrix(
    dataset: InteractionDataset, n_columns: int
) -> "sparse.csr_array[np.int64]":
    """Return a matrix of consumers by items with 1, which is `PRIOR_PURCHASE`, for a purchase."""
    entries = np.ones(len(dataset), bool), (dataset.consumers, dataset.items)
    is_purchased = sparse.csr_array(entries, (dataset.n_consumers, n_columns))
    return cast("sparse.csr_array[np.int64]", is_purchased.astype(np.int64))


def _choose_sample_size(
    is_purchased: "sparse.csr_array[np.int64]", consumers: Ints, weights: Floats | None = None
) -> int:
    """Return how many of `consumers`, sampled by `weights`, have `MAX_PURCHASED_PAIRS` in all."""
    mean_items = np.average(np.diff(is_purchased.indptr)[consumers], weights=weights)
    return int(np.clip(MAX_PURCHASED_PAIRS / mean_items, MIN_VISITORS, MAX_VISITORS))


def _sample_systematically(probability: Floats, offsets: Floats) -> tuple[Ints, Ints]:
    """Draw a systematic sample with these inclusion probabilities for each uniform offset.

    Returns:
        For each selection, the index of its offset and its index in `probability`.
    """
    cumulative = probability.cumsum()
    points = offsets[:, None] + np.arange(np.ceil(cumulative[-1]))
    rows, columns = np.nonzero(points < cumulative[-1])
    return rows, np.searchsorted(cumulative, points[rows, columns], side="right")
