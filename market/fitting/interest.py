"""Fitting the models of interest, from which items each consumer chose."""

from typing import NamedTuple

import attrs
import numpy as np

from market.fitting.choice import MAX_REPEAT_EFFECT
from market.fitting.dataset import build_history
from market.fitting.preferences import (
    Biases,
    TunedAffinity,
    fit_neighbors,
    get_factor_fit_functions,
    sample_baskets,
    tune_affinity,
)
from market.fitting.splitting import TrainTestSplit
from market.model.fitted.affinity import FactorAffinity, NeighborAffinity
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.interest import InterestModel
from strategies._utils.arrays import Floats

FLOOR_SHARE = 0.5  # of the mean affinity, as smoothing toward a uniform choice
N_SAMPLED_IDS = 300  # consumers, and items, over which that mean is taken
# An item's sales can fall because it has lost its appeal, or only because it is seldom shown.
TREND_WEIGHT = 0.5
# The share of a popular item's extra interest that is due to awareness, and not to a higher rating.
POPULARITY_DISCOUNT = 0.75


class InterestFitter(NamedTuple):
    """The two affinities of an interest, as tuned on a history's purchases."""

    factors: TunedAffinity[FactorAffinity]
    neighbors: TunedAffinity[NeighborAffinity]

    def refit(self, dataset: InteractionDataset) -> InterestModel:
        """Fit an interest to the items of `dataset`, or to the liked ones if it has ratings."""
        dataset = _select_liked(dataset)
        return build_interest(self.factors.refit(dataset), self.neighbors.refit(dataset))


def build_interest(factors: FactorAffinity, neighbors: NeighborAffinity) -> InterestModel:
    """Blend two tuned affinities of purchases, with offsets of 0."""
    n_consumers = len(factors.consumer_bias)
    n_items = len(factors.item_bias)
    rng = np.random.default_rng(0)
    consumers = rng.permutation(n_consumers)[:N_SAMPLED_IDS, None]
    items = rng.permutation(n_items)[None, :N_SAMPLED_IDS]
    affinity = (factors.predict(consumers, items) + neighbors.predict(consumers, items)) / 2
    return InterestModel(
        factors=factors,
        neighbors=neighbors,
        floor=FLOOR_SHARE * float(affinity.clip(0).mean()) + 1e-9,
        consumer_offsets=np.zeros(n_consumers),
        item_offsets=np.zeros(n_items),
    )


def compute_trends(dataset: InteractionDataset, shares: Floats) -> Floats:
    """Return the log of each item's forecast `shares` over its share of the whole history."""
    counts = np.bincount(dataset.items, minlength=dataset.n_items)
    return np.asarray(np.log(shares * len(dataset) / counts))


def fit_repeat_offset(fitter: InterestFitter, split: TrainTestSplit) -> float:
    """Return the offset with which interest predicts the real number of repeats in `split.test`.

    An affinity is high for the purchases that it was fitted to, even where nobody buys twice.
    """
    test = split.warm_test
    if not len(test):
        return 0.0
    n_items = split.train.n_items
    consumers, baskets = sample_baskets(test, np.random.default_rng(0), n_columns=n_items)
    is_chosen = baskets[:, :n_items].astype(bool).toarray()
    train = split.train.select_rows(np.isin(split.train.consumers, consumers))
    is_repeat = ~build_history(train).eligibility.mask(consumers)
    model = build_interest(fitter.factors.train_affinity, fitter.neighbors.train_affinity)
    odds = np.exp(model.predict(consumers[:, None], np.arange(n_items)[None, :]))
    repeat_odds = odds.sum(axis=1, where=is_repeat) / (odds.sum(axis=1, where=~is_repeat) + 1e-12)
    offsets = np.linspace(-MAX_REPEAT_EFFECT, MAX_REPEAT_EFFECT, 101)
    repeat_shares = 1 - 1 / (1 + np.exp(offsets)[:, None] * repeat_odds)
    expected_counts = repeat_shares @ is_chosen.sum(axis=1)
    return float(np.interp(is_chosen[is_repeat].sum() + 0.5, expected_counts, offsets))


def fit_selection(
    dataset: InteractionDataset, split: TrainTestSplit
) -> tuple[InterestFitter, InterestModel, InterestModel]:
    """Fit the interest that corrects predicted ratings, from normalized ratings.

    Returns:
        The tuned affinities, and the interest as fitted to `split.train` and to `dataset`.
    """
    rng = np.random.default_rng(0)
    liked = TrainTestSplit(*map(_select_liked, split))
    fit_functions = get_factor_fit_functions(_select_liked(dataset))
    factors = tune_affinity(fit_functions, liked, rng, repeats=False)
    neighbors = tune_affinity([fit_neighbors], liked, rng, repeats=False)
    fitter = InterestFitter(factors, neighbors)
    train_model = build_interest(factors.train_affinity, neighbors.train_affinity)

    # A model overrates its training pairs, so the interest of an item's raters is measured on
    # held-out ratings, as a linear function of the item's popularity.
    test = split.warm_test
    design = np.column_stack([np.ones(len(test)), _compute_popularity(split.train)[test.items]])
    intercept, slope = np.linalg.lstsq(design, train_model.predict(test.consumers, test.items))[0]

    def add_offsets(model: InterestModel, source: InteractionDataset) -> InterestModel:
        assert source.ratings is not None
        biases = Biases.from_dataset(source).items
        biases = (biases - biases[source.items].mean()) / (source.ratings.std() or 1.0)
        rater_interest = intercept + POPULARITY_DISCOUNT * slope * _compute_popularity(source)
        return attrs.evolve(model, item_offsets=-biases - rater_interest)

    return (
        fitter,
        add_offsets(train_model, split.train),
        add_offsets(fitter.refit(dataset), dataset),
    )


def _select_liked(dataset: InteractionDataset) -> InteractionDataset:
    """Return the ratings that are not below the mean as purchases. Orders are unchanged."""
    if dataset.ratings is None or not len(dataset):
        return attrs.evolve(dataset, ratings=None)
    is_liked = dataset.ratings >= min(dataset.ratings.mean(), dataset.ratings.max())
    return attrs.evolve(dataset.select_rows(is_liked), ratings=None)


def _compute_popularity(dataset: InteractionDataset) -> Floats:
    """Return the log of each item's purchase count, minus its mean over the purchases."""
    log_counts = np.log(np.bincount(dataset.items, minlength=dataset.n_items))
    return np.asarray(log_counts - log_counts[dataset.items].mean())
