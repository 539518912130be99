"""A history with two clusters of consumers, which any personalized model should recover."""

import numpy as np

from strategies import History, create
from tests.support import make_rng, to_dense

ALL_CONSUMERS = np.arange(40)


def make_two_cluster_history(has_ratings=True, scale=1.0, shift=0.0, shape=(40, 30)):
    """Make a history in which even consumers prefer even items, and odd consumers odd items."""
    consumers, items = np.nonzero(make_rng().random(shape) < 0.5)
    is_preferred = consumers % 2 == items % 2
    sizes = {"n_consumers": shape[0], "n_items": shape[1]}
    if not has_ratings:
        return History.of(consumers[is_preferred], items[is_preferred], **sizes)
    ratings = np.where(is_preferred, 4, 1) + make_rng(1).integers(2, size=len(items))
    return History.of(consumers, items, ratings * scale + shift, **sizes)


def compute_scores(strategy, history):
    """Return the dense scores of `ALL_CONSUMERS`."""
    scores = create(strategy).score(history, ALL_CONSUMERS, make_rng())
    return to_dense(scores, len(ALL_CONSUMERS))
