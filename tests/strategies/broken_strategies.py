"""Strategies with one deliberate defect each, and valid ones that could be false positives."""

import random

import numpy as np

from strategies import Cursor, InputError, Scorer


def count_purchases(history):
    return np.bincount(history.items, minlength=history.n_items).astype(float)


class LowestIds:
    """The lowest eligible ids. It is valid, and a subclass overrides one method with a defect."""

    def recommend(self, history, consumers, k, rng):
        rows = [self.select_items(mask, k) for mask in self.get_masks(history, consumers)]
        return self.finalize_slates(np.array([[*row, *[-1] * (k - len(row))] for row in rows]))

    def get_masks(self, history, consumers):
        return history.eligibility.mask(consumers)

    def select_items(self, mask, k):
        return np.flatnonzero(mask)[:k]

    def finalize_slates(self, slates):
        return slates


class RecommendsOwnedItems(LowestIds):
    def get_masks(self, history, consumers):
        return [history.eligibility.on_sale for _ in consumers]


class RecommendsItemsOffSale(LowestIds):
    def get_masks(self, history, consumers):
        return super().get_masks(history, consumers) | ~history.eligibility.on_sale


class FiltersByStaleHistory(LowestIds):
    def get_masks(self, history, consumers):
        is_owned = np.zeros((history.n_consumers, history.n_items), bool)
        is_owned[history.consumers, history.items] = not history.eligibility.repeats
        return ~is_owned[consumers] & history.eligibility.on_sale


class RecommendsContextItem(LowestIds):
    def get_masks(self, history, consumers):
        is_context = history.context[consumers, None] == np.arange(history.n_items)
        return super().get_masks(history, consumers) | (is_context & history.eligibility.on_sale)


class RecommendsCartItems(LowestIds):
    def get_masks(self, history, consumers):
        masks = super().get_masks(history, consumers)
        if history.placement == "cart":
            baskets = history.get_session(consumers).basket
            masks |= (baskets[:, :, None] == np.arange(history.n_items)).any(axis=1)
        return masks & history.eligibility.on_sale


class AssumesContextItem(Scorer):
    def score(self, history, consumers, rng):
        if history.placement == "home":
            return count_purchases(history)
        context = history.context[consumers]
        return np.eye(history.n_items)[context[context >= 0]].reshape(len(consumers), -1)


class ReadsLastSessionColumn(Scorer):
    """Rows are padded on the right, so the last column depends on the batch's longest session."""

    def score(self, history, consumers, rng):
        last_items = history.get_session(consumers).impressions[:, -1:]
        return (last_items[:, :, None] == np.arange(history.n_items)).sum(axis=1)


class PadsWithDuplicates(LowestIds):
    def finalize_slates(self, slates):
        return np.where(slates == -1, slates[:, :1], slates)


class ReturnsOneBasedIds(LowestIds):
    def finalize_slates(self, slates):
        return np.where(slates == -1, -1, slates + 1)


class TransposesSlates(LowestIds):
    def finalize_slates(self, slates):
        return slates.T


class ReturnsFloats(LowestIds):
    def finalize_slates(self, slates):
        return slates.astype(float)


class ReturnsRaggedRows(LowestIds):
    def finalize_slates(self, slates):
        return [row[row != -1].tolist() for row in slates]


class FiltersAfterTruncating(LowestIds):
    def select_items(self, mask, k):
        return np.flatnonzero(mask[:k])


class AssumesEligibleItem(LowestIds):
    def select_items(self, mask, k):
        return [np.flatnonzero(mask)[0]]


class ReturnsTooFewScores(Scorer):
    def score(self, history, consumers, rng):
        return np.bincount(history.items)


class AssumesNonemptyHistory(Scorer):
    def score(self, history, consumers, rng):
        return count_purchases(history) / history.ratings.max()


class AssumesKnownConsumer(Scorer):
    def score(self, history, consumers, rng):
        if not len(history):
            return count_purchases(history)
        last_items = dict(zip(history.consumers, history.items, strict=True))
        return np.eye(history.n_items)[[last_items[consumer] for consumer in consumers]]


class AssumesNewPurchases(Scorer):
    offset = 0

    def score(self, history, consumers, rng):
        new_purchases = history.since(self.offset)
        self.offset = len(history)
        return count_purchases(history) + (new_purchases.items.max() * 0 if len(history) else 0)


class ModifiesRatings(Scorer):
    def score(self, history, consumers, rng):
        history.ratings[:] -= 3
        return count_purchases(history)


class ModifiesFeatures(Scorer):
    def score(self, history, consumers, rng):
        if history.item_features is not None:
            history.item_features[:] -= 1
        return count_purchases(history)


class ModifiesClicks(Scorer):
    def score(self, history, consumers, rng):
        history.impressions.clicked[:] |= history.impressions.bought
        return count_purchases(history)


class AssumesFeatures(Scorer):
    def score(self, history, consumers, rng):
        return history.item_features[:, 0]


class CountsSlatesAsImpressions(Scorer):
    """A Thompson sampler that counts the slates it returned instead of the site's impressions."""

    warm_start = True
    slate_counts = 0

    def score(self, history, consumers, rng):
        return rng.beta(1 + count_purchases(history), 1 + self.slate_counts)

    def recommend(self, history, consumers, k, rng):
        slates = super().recommend(history, consumers, k, rng)
        counts = np.bincount(slates[slates >= 0], minlength=history.n_items)
        self.slate_counts = self.slate_counts + counts
        return slates


class DoubleCountsImpressions(Scorer):
    impression_counts = 0

    def score(self, history, consumers, rng):
        counts = np.bincount(history.impressions.items, minlength=history.n_items)
        self.impression_counts = self.impression_counts + counts
        return self.impression_counts


class UsesGlobalNumpyRng(Scorer):
    def score(self, history, consumers, rng):
        return np.random.random(history.n_items)  # noqa: NPY002


class UsesGlobalPythonRng(Scorer):
    def __init__(self):
        self.offset = random.random()

    def score(self, history, consumers, rng):
        return count_purchases(history)


class UsesUnseededRng(Scorer):
    def score(self, history, consumers, rng):
        return np.random.default_rng().random(history.n_items)


class ReversesSlates(Scorer):
    def score(self, history, consumers, rng):
        return count_purchases(history)

    def recommend(self, history, consumers, k, rng):
        slates = super().recommend(history, consumers, k, rng)
        return np.where((slates != -1).all(axis=1, keepdims=True), slates[:, ::-1], slates)


class FitsOnce(Scorer):
    scores = None

    def score(self, history, consumers, rng):
        if self.scores is None:
            self.scores = count_purchases(history)
        return self.scores


class FitsOnceWithNoise(FitsOnce):
    def score(self, history, consumers, rng):
        return super().score(history, consumers, rng) + rng.random(history.n_items)


class DoubleCountsUnchangedHistory(Scorer):
    """Correct, unless it is called twice with the same history."""

    def __init__(self):
        self.cursor = Cursor()
        self.total_counts = 0
        self.latest_counts = 0

    def score(self, history, consumers, rng):
        if len(new_purchases := self.cursor.advance(history)):
            self.latest_counts = count_purchases(new_purchases)
        self.total_counts = self.total_counts + self.latest_counts
        return self.total_counts + np.zeros(history.n_items)


class SubtractsBatchMean(Scorer):
    def score(self, history, consumers, rng):
        rows = history.matrix[consumers].toarray()
        return rows - rows.mean(axis=0)


class NoisyScorer(Scorer):
    def score(self, history, consumers, rng):
        return count_purchases(history) + rng.normal(size=(len(consumers), history.n_items))


class EpsilonGreedy(LowestIds):
    def recommend(self, history, consumers, k, rng):
        self.rng = rng
        return super().recommend(history, consumers, k, rng)

    def select_items(self, mask, k):
        items = np.flatnonzero(mask)
        return (self.rng.permutation(items) if self.rng.random() < 0.2 else items)[:k]


class MovingAverage(Scorer):
    warm_start = True
    average = 0

    def score(self, history, consumers, rng):
        self.average = (self.average + count_purchases(history)) / 2
        return self.average


class RequiresRatings(Scorer):
    def accept(self, history):
        if history.feedback != "ratings":
            raise InputError("feedback must be ratings")

    def score(self, history, consumers, rng):
        assert history.feedback == "ratings"
        return count_purchases(history)


class OmitsRngParameter(Scorer):
    def score(self, history, consumers):
        return count_purchases(history)


class RejectsEveryMarket(LowestIds):
    def accept(self, history):
        raise InputError("the strategy requires a million items")
