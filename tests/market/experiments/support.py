"""Building a study from given values without running it, and work of a known CPU cost."""

import time
from string import ascii_lowercase

import numpy as np
import polars as pl

from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import ComparisonDesign, Condition, MetricInfo
from market.experiments.result import ExperimentMetadata, ExperimentResult, RunRecord


def make_analysis(values, draws=None):
    """Make a one-step study of strategies a, b, ... from a table of strategies by seeds.

    `draws` has each seed's value of some scenario keys, whose range is 0 to 1.
    """
    conditions = [Condition(label, label) for label in ascii_lowercase[: len(values)]]
    draws = draws or {}
    table = np.array(values, float)
    indices, seeds = np.indices(table.shape).reshape(2, -1).tolist()
    columns = {"condition": indices, "seed": seeds, "step": 1, "segment": "all", "metric": "score"}
    design = ComparisonDesign(
        objective="score",
        conditions=conditions,
        metric_info={"score": MetricInfo("", running=False, lower_is_better=False)},
        window=None,
        draws=draws,
    )
    result = ExperimentResult(
        name="",
        design=design,
        seeds=list(range(table.shape[1])),
        runs=[RunRecord(index, seed, "", None) for index, seed in zip(indices, seeds, strict=True)],
        values=pl.DataFrame(columns | {"value": table.ravel()}),
        metadata=ExperimentMetadata(
            scenario={"sensitivity": dict.fromkeys(draws, (0, 1))}, versions={}
        ),
    )
    return StudyAnalysis(result, custom_metrics={})


def spend_cpu_time(seconds):
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        pass
