"""Small markets and histories that many tests use."""

import time
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal
from scipy import sparse

import market
from market.log.schema import TABLES
from strategies import History

ROOT = Path(__file__).parents[1]
SAVED_DIRECTORY = ROOT / "tests" / "saved"
SLOW_STRATEGIES = "cornac", "lenskit"  # their libraries are installed only for the slow tests
SMALL_OVERRIDES = {"steps": 6, "consumers.count": 30, "items.count": 40}
SMALL_FLAGS = [
    word for key, value in SMALL_OVERRIDES.items() for word in ("--set", f"{key}={value}")
]


def load_small_scenario(name="yamashita2009", /, **overrides):
    """Load a bundled scenario at a small size. Write a dotted key as `consumers__count`."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return market.load_scenario(name, SMALL_OVERRIDES | overrides)


def get_metric_series(log, metric, segment="all"):
    return market.metrics(log, metric).filter(segment=segment)["value"].to_list()


def compute_metric_mean(log, metric):
    return market.metrics(log, metric).filter(segment="all")["value"].mean()


def assert_same_events(actual, expected, through=None):
    """Assert that two logs have identical tables, optionally only through a step."""
    for table in TABLES:
        frames = [log.scan(table).collect() for log in (actual, expected)]
        if through is not None and "step" in frames[0]:
            frames = [frame.filter(pl.col("step") <= through) for frame in frames]
        elif through is not None and table == "items":  # later launches may depend on later sales
            is_launched = pl.col("launched") <= through
            frames = [frame.with_columns(is_launched).fill_null(False) for frame in frames]
        assert_frame_equal(*frames, check_exact=True)


def make_history(profiles, n_items=None, **options):
    """Make a history from each consumer's dict of ratings by item, or set of purchases."""
    is_rated = any(isinstance(profile, dict) for profile in profiles)
    pairs = [(consumer, item) for consumer, profile in enumerate(profiles) for item in profile]
    items = [item for _, item in pairs]
    return History.of(
        [consumer for consumer, _ in pairs],
        items,
        [profiles[consumer][item] for consumer, item in pairs] if is_rated else None,
        n_consumers=len(profiles),
        n_items=n_items or 1 + max(items),
        **options,
    )


def make_rng(seed=0):
    return np.random.default_rng(seed)


def to_dense(scores, row_count):
    """Convert any form of scores to shape `(row_count, n_items)`, with NaN for no score."""
    if not sparse.issparse(scores):
        return np.broadcast_to(np.asarray(scores, float), (row_count, scores.shape[-1]))
    table = np.full(scores.shape, np.nan)
    entries = scores.tocoo()
    table[entries.row, entries.col] = entries.data
    return table


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
        time.sleep(0.02)
