"""Splitting a dataset into train and test sets, and scoring slates against the test set."""

from typing import NamedTuple, Self

import attrs
import numpy as np

from market.fitting.dataset import compute_base_prices
from market.measures.formulas import compute_ndcg, compute_rank_discounts
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints

TEST_FRACTION = 0.2  # of the purchases


class TrainTestSplit(NamedTuple):
    """Two datasets with the same ids. Consumers and items that `train` lacks have the highest."""

    train: InteractionDataset
    test: InteractionDataset

    @property
    def warm_test(self) -> InteractionDataset:
        """The test purchases whose consumer and item both occur in `train`."""
        train, test = self
        return test.select_rows((test.consumers < train.n_consumers) & (test.items < train.n_items))


class RankingScores(NamedTuple):
    """Ranking metrics, each of shape `(n_consumers,)`."""

    ndcg: Floats
    recall: Floats
    precision: Floats


class RankingTestSet(NamedTuple):
    """The relevant test purchases, and a sample of the consumers who have at least one."""

    consumers: Ints
    relevant: InteractionDataset

    @classmethod
    def from_split(
        cls,
        train: InteractionDataset,
        warm_test: InteractionDataset,
        repeats: bool,
        max_consumers: int,
    ) -> Self:
        """Select the test purchases that are not rated below the median of `train`.

        Args:
            train: The purchases to learn from.
            warm_test: Later purchases whose consumer and item both occur in `train`.
            repeats: Whether a repeat of a purchase in `train` is relevant.
            max_consumers: The maximum sample size.
        """
        relevant = warm_test
        if warm_test.ratings is not None and train.ratings is not None:
            relevant = relevant.select_rows(warm_test.ratings >= np.median(train.ratings))
        if not repeats:
            pair_keys = relevant.consumers * train.n_items + relevant.items
            relevant = relevant.select_rows(~np.isin(pair_keys, train.pair_keys))
        consumers = np.random.default_rng(0).permutation(np.unique(relevant.consumers))
        return cls(np.sort(consumers[:max_consumers]), relevant)

    def score(self, slates: Ints) -> RankingScores:
        """Score `slates` of shape `(n_consumers, k)`, whose rows match `consumers`."""
        consumers, relevant = self
        k = slates.shape[1]
        pair_keys = np.unique(relevant.pair_keys)
        slate_keys = consumers[:, None] * relevant.n_items + slates
        hits = np.isin(slate_keys, pair_keys) & (slates != EMPTY)
        n_relevant = np.bincount(pair_keys // relevant.n_items)[consumers]
        return RankingScores(
            ndcg=compute_ndcg(hits @ compute_rank_discounts(k), n_relevant, k),
            recall=hits.sum(axis=1) / n_relevant,
            precision=hits.mean(axis=1),
        )


def find_cutoff_step(dataset: InteractionDataset, test_fraction: float = TEST_FRACTION) -> int:
    """Return the step after which the fraction of purchases is closest to `test_fraction`.

    At least one purchase follows it, unless all purchases are in one step.
    """
    counts = np.bincount(dataset.steps)
    steps = np.flatnonzero(counts)
    fractions = 1 - counts[steps].cumsum()[:-1] / len(dataset)
    return int(steps[np.abs(fractions - test_fraction).argmin() if len(fractions) else 0])


def split_by_time(dataset: InteractionDataset) -> TrainTestSplit:
    """Split `dataset` so that about the last `TEST_FRACTION` of its purchases are the test set."""
    return split_by_mask(dataset, dataset.steps > find_cutoff_step(dataset))


def split_by_mask(dataset: InteractionDataset, is_test: Bools) -> TrainTestSplit:
    """Split `dataset` by a mask of its purchases, and renumber its consumers and items."""
    consumers, n_consumers = _sort_train_ids_first(dataset.consumers[~is_test], dataset.n_consumers)
    items, n_items = _sort_train_ids_first(dataset.items[~is_test], dataset.n_items)
    dataset = attrs.evolve(
        dataset,
        consumers=consumers.argsort()[dataset.consumers],
        items=items.argsort()[dataset.items],
    )
    train = _select_metadata(
        dataset.select_rows(~is_test), consumers[:n_consumers], items[:n_items]
    )
    last_step_fraction = dataset.last_step_fraction if train.last_step == dataset.last_step else 1.0
    return TrainTestSplit(
        train=attrs.evolve(
            train, price=compute_base_prices(train), last_step_fraction=last_step_fraction
        ),
        test=_select_metadata(dataset.select_rows(is_test), consumers, items),
    )


def _sort_train_ids_first(train_ids: Ints, n_ids: int) -> tuple[Ints, int]:
    """Return all ids, starting with those in `train_ids`, and the number of those."""
    is_absent = np.bincount(train_ids, minlength=n_ids) == 0
    return np.argsort(is_absent, kind="stable"), int(n_ids - is_absent.sum())


def _select_metadata(
    dataset: InteractionDataset, consumers: Ints, items: Ints
) -> InteractionDataset:
    """Reindex the fields that have an entry for each consumer or item."""
    return attrs.evolve(
        dataset,
        consumer_labels=[dataset.consumer_labels[consumer] for consumer in consumers.tolist()],
        segments=dataset.segments and [dataset.segments[index] for index in consumers.tolist()],
        item_labels=[dataset.item_labels[item] for item in items.tolist()],
        titles=[dataset.titles[item] for item in items.tolist()],
        categories=[dataset.categories[item] for item in items.tolist()],
        sellers=dataset.sellers and [dataset.sellers[item] for item in items.tolist()],
        price=None if dataset.price is None else dataset.price[items],
        margin=None if dataset.margin is None else dataset.margin[items],
    )
