import numpy as np

from strategies import InputError, Scorer


class Trending(Scorer):
    """What has sold lately: a sale counts half as much every `half_life` steps."""

    def __init__(self, half_life: float = 5.0):
        if half_life <= 0:
            raise InputError(f"half_life must be > 0, got {half_life}")
        self.half_life = half_life

    def score(self, history, consumers, rng):
        age = history.steps.max(initial=0) - history.steps
        sales = np.bincount(history.items, 0.5 ** (age / self.half_life), history.n_items)
        return np.where(sales > 0, sales, np.nan)  # NaN excludes items with no sales
