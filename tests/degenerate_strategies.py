"""Degenerate strategies, which must never have the highest revenue in a valid market."""

import numpy as np

import strategies


def count_sales(history):
    return np.bincount(history.items, minlength=history.n_items).astype(float)


class MostExpensive(strategies.Scorer):
    def score(self, history, consumers, rng):
        return history.attributes["price"]


class Cheapest(strategies.Scorer):
    def score(self, history, consumers, rng):
        return -history.attributes["price"]


class LeastSold(strategies.Scorer):
    def score(self, history, consumers, rng):
        return -count_sales(history)


class NegatedMF(strategies.MatrixFactorisation):
    def score(self, history, consumers, rng):
        return -super().score(history, consumers, rng)


class MostExpensiveSold(strategies.Scorer):
    def score(self, history, consumers, rng):
        return np.where(count_sales(history) > 1, history.attributes["price"], np.nan)


DEGENERATE_STRATEGIES = [MostExpensive, Cheapest, LeastSold, NegatedMF, MostExpensiveSold]
