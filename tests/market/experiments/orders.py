"""Orders of consumers who keep returning, each at their own rate."""

import numpy as np

from market.model.fitted.dataset import InteractionDataset


def sample_orders(rng, step_count, steps_per_week=1, consumer_count=2000):
    """Sample each consumer's revenue on each step. Their weekly rates are Beta(1, 3)."""
    shape = consumer_count, step_count
    rates = rng.beta(1, 3, (consumer_count, 1)) / steps_per_week
    return (rng.random(shape) < rates) * rng.gamma(4, 5, shape)


def make_dataset(revenue, step="1w"):
    """Make a history of one item from a table of consumers by steps."""
    steps, consumers = np.nonzero(revenue.T)
    return InteractionDataset(
        consumers=consumers,
        items=np.zeros_like(consumers),
        steps=steps + 1,
        ratings=None,
        quantities=None,
        paid=revenue[consumers, steps],
        step=step,
        start="2024-01-01",
        last_step_fraction=1.0,
        consumer_labels=[None] * len(revenue),
        item_labels=[None],
        titles=[None],
        categories=[None],
        price=np.ones(1),
        margin=None,
    )
