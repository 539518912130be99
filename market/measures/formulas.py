"""The formulas that metrics, offline scores and the fit check share."""

import numpy as np

from strategies._utils.arrays import Floats, Ints


def compute_gini(sales: Ints) -> float:
    """Compute the Gini coefficient of `sales`, a count for each item."""
    return compute_gini_from_tail_counts(len(sales) - np.bincount(sales).cumsum(), len(sales))


def compute_gini_from_tail_counts(tail_counts: Ints, n_items: int) -> float:
    """Compute the Gini coefficient, where `tail_counts[n]` items have more than n sales."""
    return float(1 - tail_counts @ tail_counts / (n_items * tail_counts.sum()))


def compute_rank_discounts(k: int) -> Floats:
    """Compute the discounted gain of a hit at each of `k` ranks."""
    return 1 / np.log2(np.arange(k) + 2)


def compute_ndcg(dcg: Floats, relevant_counts: Ints, k: int) -> Floats:
    """Divide each slate's discounted cumulative gain by that of the ideal slate.

    Args:
        dcg: The sum of the rank discounts of each slate's hits, `(n_slates,)`.
        relevant_counts: The number of relevant candidates, at least 1, `(n_slates,)`.
        k: The slate size.
    """
    ideal_dcg = compute_rank_discounts(k).cumsum()[np.minimum(relevant_counts, k) - 1]
    return np.asarray(dcg / ideal_dcg)
