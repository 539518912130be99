"""Fitting the two affinity models, and tuning their weights on held-out purchases."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, Self, TypeVar

import attrs
import numpy as np
import polars as pl
from scipy import sparse

from market.fitting.dataset import build_baskets, build_history, get_purchases, get_visits
from market.fitting.splitting import TrainTestSplit
from market.model.fitted.affinity import Affinity, FactorAffinity, ItemWeights, NeighborAffinity
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import convert_ratings_to_utility
from strategies._kernels.keyed_random import Key
from strategies._kernels.sparse_rows import SparseRows
from strategies._kernels.top_k import select_top_k
from strategies._utils.arrays import EMPTY, Floats, Ints, split_batches
from strategies.als.model import Factorization
from strategies.history import CsrArray

BIAS_DAMPING = 4.0  # the pseudo-count of average ratings in each bias
MAX_POPULARITY_BIAS = 0.1  # the bestseller's; it ranks the items that the personal term does not
MAX_FACTORS = {"ratings": 8, "purchases": 16}
REGULARIZATIONS = {"ratings": (3.0, 15.0), "purchases": (3.0,)}
UNOBSERVED_WEIGHT = 0.1  # of a pair with no purchase, whose target is 0
N_NEIGHBORS = 50
SIMILARITY_SHRINKAGE = 5.0
MAX_PROFILE_LENGTH = 300  # a consumer's latest purchases in the similarity, which bounds its cost

# The size of a dense sample of visits by items.
MAX_SAMPLE_CELLS = 3_000_000
MIN_SAMPLE_VISITS = 100
MAX_SAMPLE_VISITS = 2000

AffinityT = TypeVar("AffinityT", bound=Affinity)


class Biases(NamedTuple):
    """The baseline model, on the scale of utility. The item biases include the global mean."""

    consumers: Floats
    items: Floats

    @classmethod
    def from_dataset(cls, dataset: InteractionDataset) -> Self:
        """Fit damped mean ratings by alternation, or a popularity bias for orders."""
        consumer_bias = np.zeros(dataset.n_consumers)
        if dataset.ratings is None:
            sales = np.bincount(dataset.items, minlength=dataset.n_items)
            return cls(consumer_bias, MAX_POPULARITY_BIAS * np.sqrt(sales / sales.max()))

        def compute_damped_means(ids: Ints, values: Floats) -> Floats:
            return np.bincount(ids, values) / (np.bincount(ids) + BIAS_DAMPING)

        consumers = dataset.consumers
        items = dataset.items
        mean = dataset.ratings.mean()
        centered = dataset.ratings - mean
        for _ in range(10):
            item_bias = compute_damped_means(items, centered - consumer_bias[consumers])
            consumer_bias = compute_damped_means(consumers, centered - item_bias[items])
        return cls(consumer_bias, item_bias + mean)

    def predict(self, dataset: InteractionDataset) -> Floats:
        """Return the baseline for each purchase of `dataset`."""
        return self.consumers[dataset.consumers] + self.items[dataset.items]

    def compute_residuals(self, dataset: InteractionDataset) -> InteractionDataset:
        """Subtract the baseline from the ratings. Orders are returned unchanged."""
        if dataset.ratings is None:
            return dataset
        return attrs.evolve(dataset, ratings=dataset.ratings - self.predict(dataset))


class TunedAffinity(NamedTuple, Generic[AffinityT]):
    """A fitting function, with the weights that were selected for it on a test set.

    Attributes:
        fit: Fits the biases and the personal term.
        loyalty_share: The weight of loyalty in its mixture with the personal term.
        scale: The factor on that mixture.
        rmse: The error on the test set: 0 for orders, and NaN if the test set is empty.
        train_affinity: The affinity that was fitted to the train set.
    """

    fit: Callable[[InteractionDataset], AffinityT]
    loyalty_share: float
    scale: float
    rmse: float
    train_affinity: AffinityT

    def refit(self, dataset: InteractionDataset) -> AffinityT:
        """Fit an affinity to `dataset` with the selected weights."""
        affinity = self.fit(dataset)
        _add_loyalty(affinity, dataset, self.loyalty_share)
        affinity.scale(self.scale)
        return affinity


def normalize_ratings(dataset: InteractionDataset, rating_levels: Floats) -> InteractionDataset:
    """Rescale the ratings to utilities from 0 to 1. Orders are returned unchanged."""
    if dataset.ratings is None:
        return dataset
    return attrs.evolve(dataset, ratings=convert_ratings_to_utility(dataset.ratings, rating_levels))


def tune_affinity(
    fit_functions: Sequence[Callable[[InteractionDataset], AffinityT]],
    split: TrainTestSplit,
    rng: np.random.Generator,
    *,
    repeats: bool,
) -> TunedAffinity[AffinityT]:
    """Tune each of `fit_functions` on `split`, and return the one with the lowest test error.

    Loyalty is added only if `repeats` is true. Ratings must be normalized.
    """
    test = split.warm_test
    candidates = []
    for fit in fit_functions:
        affinity = fit(split.train)
        loyalty_share = _fit_loyalty_share(affinity, split, rng) if repeats else 0.0
        _add_loyalty(affinity, split.train, loyalty_share)
        scale = _fit_scale(affinity, test)
        affinity.scale(scale)
        rmse = _compute_rmse(affinity, test)
        candidates.append(TunedAffinity(fit, loyalty_share, scale, rmse, affinity))
    return min(candidates, key=lambda candidate: candidate.rmse)


def get_factor_fit_functions(
    dataset: InteractionDataset,
) -> list[Callable[[InteractionDataset], FactorAffinity]]:
    """Return a matrix factorization sized for `dataset` for each candidate regularization."""
    feedback = "purchases" if dataset.ratings is None else "ratings"
    n_factors = int(np.clip(np.sqrt(len(dataset)) / 10, 2, MAX_FACTORS[feedback]))
    return [
        partial(_fit_factors, n_factors=n_factors, regularization=regularization)
        for regularization in REGULARIZATIONS[feedback]
    ]


def fit_neighbors(dataset: InteractionDataset) -> NeighborAffinity:
    """Find each item's nearest neighbors by shrunk cosine similarity."""
    biases = Biases.from_dataset(dataset)
    residuals = biases.compute_residuals(dataset)
    n_later = pl.int_range(pl.len()).reverse().over("consumer")
    is_latest = get_purchases(dataset).select(n_later < MAX_PROFILE_LENGTH)
    latest = residuals.select_rows(is_latest.to_series().to_numpy())
    matrix = build_history(latest, repeats=True).matrix

    # Shrink as if each item had a few more buyers who bought nothing else.
    shrinkage = SIMILARITY_SHRINKAGE * np.mean(matrix.data**2) + 1e-12
    normalized = sparse.csr_array(matrix / np.sqrt(matrix.power(2).sum(axis=0) + shrinkage))
    neighbor_ids, similarity = find_similar_columns(normalized, N_NEIGHBORS)

    profiles = build_history(residuals, repeats=True).matrix
    lengths = np.diff(profiles.indptr)
    weights = profiles.data / np.sqrt(lengths.repeat(lengths) + SIMILARITY_SHRINKAGE)
    return NeighborAffinity(
        consumer_bias=biases.consumers,
        item_bias=biases.items,
        profiles=attrs.evolve(ItemWeights.from_matrix(profiles), weights=weights),
        neighbor_ids=neighbor_ids,
        similarity=similarity,
    )


def find_similar_columns(normalized: CsrArray, count: int) -> tuple[Ints, Floats]:
    """Find for each column of `normalized` the `count` others with the greatest positive products.

    Returns:
        Their ids, padded with -1, and the products, both of shape `(n_columns, count)`.
    """
    n_items = normalized.shape[1]
    transposed = normalized.T.tocsr()
    neighbor_ids = np.full((n_items, count), EMPTY)
    similarity = np.zeros(neighbor_ids.shape)
    for batch in split_batches(n_items, min(n_items, 20_000)):
        items = np.arange(n_items)[batch]
        cosines = transposed[batch] @ normalized
        is_diagonal = cosines.indices == items.repeat(np.diff(cosines.indptr))
        cosines.data[(cosines.data < 0) | is_diagonal] = 0
        counts = np.full(len(items), count)
        top = select_top_k(
            SparseRows.from_sparse(cosines), counts, Key(0), items, ignored_value=0.0
        )
        is_filled = np.arange(count) < top.size[:, None]
        entries = (top.start[:, None] + np.arange(count))[is_filled]
        neighbor_ids[batch][is_filled] = top.ids[entries]
        similarity[batch][is_filled] = top.values[entries]
    return neighbor_ids, similarity


def sample_baskets(
    dataset: InteractionDataset, rng: np.random.Generator, n_columns: int | None = None
) -> tuple[Ints, CsrArray]:
    """Sample as many visits as fit in a dense table of about `MAX_SAMPLE_CELLS`.

    Args:
        dataset: The purchases.
        rng: The generator for the sample.
        n_columns: The width of the table. By default, a bound on the items in the sample.

    Returns:
        The consumer of each visit, and the baskets, `(n_visits, n_items)`.
    """
    baskets, consumers = build_baskets(dataset)
    order = rng.permutation(len(consumers))[:MAX_SAMPLE_VISITS]
    widths = n_columns or np.diff(baskets.indptr)[order].cumsum().clip(0, dataset.n_items)
    n_visits = np.count_nonzero(np.arange(1, len(order) + 1) * widths <= MAX_SAMPLE_CELLS)
    sample = order[: max(MIN_SAMPLE_VISITS, int(n_visits))]
    return consumers[sample], baskets[sample]


def _fit_factors(
    dataset: InteractionDataset, n_factors: int, regularization: float
) -> FactorAffinity:
    biases = Biases.from_dataset(dataset)
    residuals = biases.compute_residuals(dataset)
    history = build_history(residuals, repeats=True)
    unobserved_weight = UNOBSERVED_WEIGHT if dataset.ratings is None else 0.0
    rng = np.random.default_rng(0)
    solver = Factorization(history, n_factors, regularization, rng, unobserved_weight)
    solver.update(history, sweeps=0)
    consumer_factors = solver.fit_consumers(np.arange(dataset.n_consumers))
    # The solver's first two columns hold its consumer and item biases. `biases` replaces both for
    # ratings. For orders the item bias is kept, since it affects choice.
    if residuals.ratings is None:
        consumer_factors = consumer_factors[:, 1:]
        item_factors = solver.items[:, 1:]
    else:
        consumer_factors = consumer_factors[:, 2:] * residuals.ratings.std()
        item_factors = solver.items[:, 2:]
    return FactorAffinity(
        consumer_bias=biases.consumers,
        item_bias=biases.items,
        consumer_factors=np.ascontiguousarray(consumer_factors),
        item_factors=np.ascontiguousarray(item_factors),
    )


def _fit_scale(affinity: Affinity, test: InteractionDataset) -> float:
    """Fit the factor on the personal term and the loyalty to held-out purchases."""
    scores = (
        affinity.predict(test.consumers, test.items)
        - affinity.consumer_bias[test.consumers]
        - affinity.item_bias[test.items]
    )
    if test.ratings is None:  # give the average real purchase an affinity of about 1
        return float((len(scores) + 1) / (scores.clip(0).sum() + 0.5))
    # Least squares, with a normal prior of mean 0.5 and standard deviation 1 for small test sets.
    residuals = test.ratings - Biases(affinity.consumer_bias, affinity.item_bias).predict(test)
    variance = (residuals @ residuals + 1e-6) / (len(residuals) + 1)
    scale = (scores @ residuals + 0.5 * variance) / (scores @ scores + variance)
    return float(np.clip(scale, 0, 10))


def _compute_rmse(affinity: Affinity, test: InteractionDataset) -> float:
    if test.ratings is None:
        return 0.0
    if not len(test):
        return np.nan
    errors = affinity.predict(test.consumers, test.items) - test.ratings
    return float(np.sqrt(np.mean(errors**2)))


def _add_loyalty(affinity: Affinity, dataset: InteractionDataset, share: float) -> None:
    """Mix in purchase frequencies, since both models see only whether an item was bought."""
    if share:
        affinity.scale(1 - share)
        affinity.loyalty = _compute_purchase_frequencies(dataset).scale(share)


def _fit_loyalty_share(
    affinity: Affinity, split: TrainTestSplit, rng: np.random.Generator
) -> float:
    """Fit the mixture of the personal term and loyalty to test baskets, by least squares."""
    test = split.warm_test
    if not len(test):
        return 0.0
    n_items = split.train.n_items
    consumers, baskets = sample_baskets(test, rng, n_columns=n_items)
    is_purchased = baskets[:, :n_items].astype(bool).toarray()
    pairs = consumers[:, None], np.arange(n_items)[None, :]
    features = (
        affinity.compute_personal_term(*pairs).clip(0),
        _compute_purchase_frequencies(split.train).get_weights(*pairs),
    )
    # Scale each row to the size of its basket, so that only the choice of items counts.
    row_sums = np.array([feature.sum(axis=1, keepdims=True) for feature in features]) + 1e-12
    for feature, row_sum in zip(features, row_sums, strict=True):
        feature *= is_purchased.sum(axis=1, keepdims=True) / row_sum
    gram = [[np.vdot(column, row) for column in features] for row in features]
    moments = [feature[is_purchased].sum() for feature in features]
    coefficients = np.linalg.lstsq(gram, moments)[0].clip(0)
    personal_weight, loyalty_weight = coefficients / row_sums.sum(axis=(1, 2))
    return float(loyalty_weight / (personal_weight + loyalty_weight)) if loyalty_weight else 0.0


def _compute_purchase_frequencies(dataset: InteractionDataset) -> ItemWeights:
    """Return the fraction of each consumer's baskets, plus an empty one, that held each item."""
    n_baskets = np.bincount(get_visits(dataset)["consumer"].to_numpy()) + 1
    entries = 1 / n_baskets[dataset.consumers], (dataset.consumers, dataset.items)
    shape = dataset.n_consumers, dataset.n_items
    return ItemWeights.from_matrix(sparse.csr_array(entries, shape))
