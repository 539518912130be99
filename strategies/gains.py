"""The gain of a rating, which lets a formula for purchases rank items from ratings.

    gain = 1 + (rating - mean) / standard deviation,   over all ratings in the history

A purchase and an average rating both have a gain of 1, and an unrated item has 0. People rate what
they expected to like, so the presence of a rating is evidence too. A predicted rating ignores that
evidence, and puts first the items that a few enthusiasts rated (Cremonesi, Koren and Turrin, 2010).
"""

from typing import Literal

import numpy as np

from strategies._utils.arrays import Floats, standardize_columns
from strategies.history import History

# What a model of ratings estimates: the gain of every item, or the rating if the item were rated.
Target = Literal["auto", "gain", "rating"]


def should_predict_ratings(target: Target, history: History) -> bool:
    """Return whether a model with this `target` estimates ratings instead of gains.

    "auto" does so only if items are assigned, since the presence of a rating is then no evidence.
    """
    is_requested = history.is_assigned if target == "auto" else target == "rating"
    return is_requested and history.feedback == "ratings"


def find_unused_target(target: Target, history: History) -> dict[str, str]:
    """Return the entry of `target` for a strategy's `find_unused_parameters`, if it has one."""
    is_unused = target == "rating" and history.feedback == "purchases"
    return {"target": "the history has no ratings"} if is_unused else {}


class RunningMoments:
    """The count, mean and standard deviation of ratings that arrive in batches."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self._squared_deviations = 0.0

    @property
    def std(self) -> float:
        """The standard deviation, or 1 while all ratings are equal to within rounding error."""
        variance = self._squared_deviations / self.count
        return float(np.sqrt(variance)) if variance > (1e-12 * self.mean) ** 2 else 1.0

    @property
    def zero_gain_rating(self) -> float:
        """The rating whose gain is 0, so that `gain = (rating - zero_gain_rating) / std`."""
        return self.mean - self.std

    def update(self, ratings: Floats) -> None:
        """Add a non-empty batch of ratings."""
        delta = float(ratings.mean()) - self.mean
        weight = len(ratings) / (self.count + len(ratings))
        self._squared_deviations += len(ratings) * ratings.var() + self.count * weight * delta**2
        self.mean += weight * delta
        self.count += len(ratings)


def standardize_ratings(ratings: Floats) -> Floats:
    """Return the gains of `ratings` minus 1, which are exactly 0 if all ratings are equal."""
    return standardize_columns(ratings)
