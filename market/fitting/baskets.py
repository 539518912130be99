"""Calibrating complements and substitutes, so that simulated baskets have the real co-purchases.

A taste model already puts some items together, and links reach further through other links. So
their strengths are solved for on a sample of the forecast baskets, with the simulation's kernel.
"""

from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy import sparse

from market.fitting.activity import VisitorForecast
from market.fitting.copurchases import (
    count_shared_baskets,
    find_substitutes,
    forecast_cosines,
    get_baskets,
    get_geometric_means,
)
from market.fitting.dataset import build_history, count_baskets
from market.fitting.splitting import TrainTestSplit
from market.model.choice.linking import PickBatch, link_picks
from market.model.choice.sampling import compute_basket_sizes
from market.model.fitted.affinity import ItemWeights
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import AffinityT_co, BasketLinks, TasteModel
from market.model.links import ItemLinks
from strategies._kernels.keyed_random import draw_key
from strategies._kernels.sparse_rows import SparseRows
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints, split_batches
from strategies.history import CsrArray

# The size of the sample.
MAX_CELLS = 20_000_000  # visitors times linked items
MAX_BASKETS = 20_000
MAX_PICKS = 300_000
MAX_BASKET_SIZE = 150
N_OTHER_ITEMS = 500  # equally likely stand-ins for all the items that have no link

N_SUBSTITUTE_ITERATIONS = 3
N_COMPLEMENT_UPDATES = 8
INITIAL_STEP_SIZE = 0.5
PRIOR_COUNT = 3  # of simulated baskets, which damps the updates of rare items


class LinkTargets(NamedTuple):
    """What the history shows of the `items` that have any link. The matrices index them.

    Attributes:
        items: Their ids.
        cosines: The result of `forecast_cosines`.
        substitutes: The result of `find_substitutes`.
    """

    items: Ints
    cosines: CsrArray
    substitutes: CsrArray

    @classmethod
    def from_history(cls, dataset: InteractionDataset, split: TrainTestSplit) -> Self:
        """Find the links in `dataset`, of which `split` is a partition."""
        baskets = get_baskets(dataset)
        matrices = forecast_cosines(baskets, split), find_substitutes(baskets)
        items = np.union1d(*(matrix.indices for matrix in matrices)).astype(np.int64)
        padding = sparse.csr_array((N_OTHER_ITEMS, N_OTHER_ITEMS))
        cosines, substitutes = (
            sparse.block_diag([matrix[items][:, items], padding], "csr") for matrix in matrices
        )
        return cls(items, cosines, substitutes)

    def drop_complements(self) -> Self:
        """Return a copy that has only the substitutes."""
        return self._replace(cosines=sparse.csr_array(self.cosines.shape))


class LogitTerms(NamedTuple):
    """The terms of the logit that a `TasteModel` does not hold.

    Attributes:
        taste_weight: The coefficient of utility.
        relative_log_price: `(n_items,)`.
        item_offsets: Added to the appeal, for the season. `(n_items,)`.
        repeats: Whether a consumer can buy an item again.
    """

    taste_weight: float
    relative_log_price: Floats
    item_offsets: Floats
    repeats: bool


def add_links(
    model: TasteModel[AffinityT_co],
    terms: LogitTerms,
    targets: LinkTargets,
    dataset: InteractionDataset,
    visitors: VisitorForecast,
) -> TasteModel[AffinityT_co]:
    """Return `model` with the links that meet `targets`, and with its items' shares unchanged."""
    if not (targets.cosines.nnz or targets.substitutes.nnz):
        return model
    sample = _BasketSample(model, terms, targets.items, dataset, visitors)
    _restore_shares(sample, targets.substitutes)
    complements, attraction = _fit_complements(sample, targets)

    def restore_ids(matrix: CsrArray) -> ItemWeights:
        entries = matrix.tocoo()
        entries.eliminate_zeros()
        coordinates = targets.items[entries.row], targets.items[entries.col]
        shape = dataset.n_items, dataset.n_items
        return ItemWeights.from_matrix(sparse.csr_array((entries.data, coordinates), shape))

    appeal = model.appeal.copy()
    appeal[targets.items] += np.log(sample.item_odds[: len(targets.items)])
    links = BasketLinks(*map(restore_ids, (complements, targets.substitutes, attraction)))
    return attrs.evolve(model, appeal=appeal, links=links)


class _BasketSample:
    """A sample of the forecast visits, with their odds and their independent picks.

    Its items are the linked ones, and then `N_OTHER_ITEMS` stand-ins.

    Attributes:
        item_odds: The factors that `scale_odds` has applied.
        typical_probability: The mean probability that a basket holds an item that it does hold.
    """

    def __init__(
        self,
        model: TasteModel[AffinityT_co],
        terms: LogitTerms,
        items: Ints,
        dataset: InteractionDataset,
        visitors: VisitorForecast,
    ) -> None:
        self._rng = rng = np.random.default_rng(0)
        n_columns = len(items) + N_OTHER_ITEMS
        weights = visitors.visits / visitors.visits.sum()
        n_baskets = min(MAX_BASKETS, int(MAX_PICKS / (weights @ visitors.basket_sizes)))
        pool = rng.choice(len(weights), n_baskets, p=weights)
        # The first distinct visitors of a weighted sample are a weighted sample too.
        _, first_indices = np.unique(pool, return_index=True)
        max_visitors = MAX_CELLS // n_columns
        if len(first_indices) > max_visitors:
            pool = np.resize(pool[: np.sort(first_indices)[max_visitors]], n_baskets)
        sampled, self._rows = np.unique(np.sort(pool), return_inverse=True)
        mean_sizes = visitors.basket_sizes[sampled]
        sizes = compute_basket_sizes(
            mean_sizes[self._rows], visitors.basket_dispersion, 1 - rng.random(n_baskets)
        )
        self._sizes = sizes.clip(max=MAX_BASKET_SIZE).astype(np.int64)

        owners = build_history(dataset).eligibility
        self._odds = np.empty((len(sampled), n_columns))
        probability_sums = np.empty(len(sampled))
        for rows in split_batches(len(sampled), dataset.n_items):
            consumers = visitors.template_ids[sampled[rows]]
            is_owned = ~owners.mask(consumers) & ~visitors.is_new[sampled[rows], None]
            odds = _compute_pick_probabilities(model, terms, consumers, is_owned)
            odds = odds.take(items, axis=1)  # unlike indexing, this keeps the rows contiguous
            self._odds[rows, : len(items)] = odds
            other_odds = (1 - odds.sum(axis=1)).clip(0) / N_OTHER_ITEMS
            self._odds[rows, len(items) :] = other_odds[:, None]
            odds *= mean_sizes[rows, None]
            probability_sums[rows] = np.square(odds / (1 + odds)).sum(axis=1)
        self.typical_probability = float(probability_sums[self._rows].sum() / self._sizes.sum())
        self.item_odds = np.ones(n_columns)
        self._sample_picks()

    def scale_odds(self, factors: Floats) -> None:
        """Multiply each item's odds by its entry of `factors`, and sample the picks again."""
        self.item_odds *= factors
        self._sample_picks()

    def build_baskets(self, complements: CsrArray, substitutes: CsrArray) -> CsrArray:
        """Link the picks, and return 1 where a basket holds an item."""
        batch = PickBatch(
            ids=np.arange(len(self._rows)),
            picks=self._picks,
            basket_sizes=self._sizes,
            odds_rows=self._rows,
            consumer_odds=self._odds,
            item_odds=self.item_odds,
            excluded_items=SparseRows.create_empty(len(self._odds)),
        )
        rows = SparseRows.from_sparse(complements), SparseRows.from_sparse(substitutes)
        baskets = link_picks(batch, ItemLinks(*rows, attraction=rows[0]), draw_key(self._rng))
        is_filled = baskets != EMPTY
        offsets = np.append(0, is_filled.sum(axis=1).cumsum())
        shape = len(baskets), len(self.item_odds)
        return sparse.csr_array((np.ones(offsets[-1]), baskets[is_filled], offsets), shape)

    def _sample_picks(self) -> None:
        """Sample with replacement, and with enough spares for `link_picks` to skip duplicates."""
        counts = 2 * self._sizes + 4
        is_filled = np.arange(counts.max()) < counts[:, None]
        row_counts = np.bincount(self._rows, counts).astype(np.int64)
        rng = np.random.default_rng(0)  # the same numbers each time, so that only the odds differ
        parts = []
        for odds, count in zip(self._odds, row_counts.tolist(), strict=True):
            cumulative = (odds * self.item_odds).cumsum()
            parts.append(cumulative.searchsorted(rng.random(count) * cumulative[-1]))
        self._picks = np.full(is_filled.shape, EMPTY)
        self._picks[is_filled] = np.concatenate(parts)


def _restore_shares(sample: _BasketSample, substitutes: CsrArray) -> None:
    """Raise the odds of each substitute, which loses the baskets that hold its rival."""
    if not substitutes.nnz:
        return
    no_links = sparse.csr_array(substitutes.shape)
    has_substitutes = np.diff(substitutes.indptr) > 0
    target_counts = count_baskets(sample.build_baskets(no_links, no_links))
    for _ in range(N_SUBSTITUTE_ITERATIONS):
        counts = count_baskets(sample.build_baskets(no_links, substitutes))
        ratios = (target_counts + PRIOR_COUNT) / (counts + PRIOR_COUNT)
        sample.scale_odds(np.where(has_substitutes, ratios, 1))


def _fit_complements(sample: _BasketSample, targets: LinkTargets) -> tuple[CsrArray, CsrArray]:
    """Return the fields `complements` and `attraction` of `ItemLinks`."""
    complements = targets.cosines * 0.0
    rows, columns = complements.tocoo().coords
    unlinked_baskets = sample.build_baskets(complements, targets.substitutes)
    counts = count_baskets(unlinked_baskets)
    # These have a number of shared baskets for each link.
    maximum = np.minimum(counts[rows], counts[columns])
    target = np.minimum(targets.cosines.data * get_geometric_means(complements, counts), maximum)
    excess = target - count_shared_baskets(unlinked_baskets, complements)

    def sum_by_item(link_counts: Floats) -> Floats:
        return np.asarray(np.bincount(rows, link_counts, len(counts)) + PRIOR_COUNT, float)

    def average_by_link(item_values: Floats) -> Floats:
        return np.asarray(np.sqrt(item_values[rows] * item_values[columns]))

    def update_complements(errors: Floats) -> None:
        updates = average_by_link(step_sizes) * errors / (maximum + PRIOR_COUNT)
        complements.data = (complements.data + updates).clip(0, 1)

    step_sizes = np.full(len(counts), INITIAL_STEP_SIZE)
    target_scales = np.ones(len(counts))
    ratios = np.full(len(counts), np.inf)
    update_complements(excess)
    for _ in range(N_COMPLEMENT_UPDATES - 1):
        baskets = sample.build_baskets(complements, targets.substitutes)
        simulated = count_shared_baskets(baskets, complements)
        # The links within a group reinforce each other, so a step that overshoots is halved.
        was_short = ratios > 1
        ratios = sum_by_item(target) / sum_by_item(simulated)
        step_sizes[(ratios > 1) != was_short] /= 2
        # Links cannot separate the pairs that tastes alone join too often, so the other pairs of
        # such an item make up for them.
        target_scales = np.minimum(1, target_scales * ratios ** (2 * step_sizes))
        update_complements(average_by_link(target_scales) * target - simulated)

    # A typical purchase has an attraction of 1, so its probability is the unit.
    attraction = complements.copy()
    attraction.data = excess.clip(0) / (counts[rows] + PRIOR_COUNT) / sample.typical_probability
    return complements, attraction


def _compute_pick_probabilities(
    model: TasteModel[AffinityT_co], terms: LogitTerms, consumers: Ints, is_owned: Bools
) -> Floats:
    """Return each item's probability of being a consumer's first pick, in a market of orders."""
    items = np.arange(len(model.appeal))[None, :]
    values = model.affinity.compute_utility(consumers[:, None], items, rated=False)
    values *= terms.taste_weight
    values += model.appeal + terms.item_offsets
    values += model.price_preference[consumers, None] * terms.relative_log_price
    values[is_owned] += model.prior_repeat_effect if terms.repeats else -100
    values -= values.max(axis=1, keepdims=True)
    odds = np.exp(values, out=values)
    odds /= odds.sum(axis=1, keepdims=True)
    return odds
