"""What an A/B test records about its conditions."""

from typing import ClassVar

import attrs

from market.experiments.storage import AB_TEST_FILE
from market.experiments.traffic.variance import TrafficProfile
from market.measures.aggregation import Window

INTERLEAVED = "interleaved"
SWITCHBACK = "switchback"
CONSUMER_SPLITS = ("shared", "separate")  # the designs that assign each consumer to one arm
DESIGN_LABELS = {
    "shared": "shared history",
    "separate": "separate history",
    INTERLEAVED: "interleaving",
    SWITCHBACK: "switchback",
}
# Condition indices. In the first two, all consumers have one arm, which gives the true effect.
ALL_A = 0
ALL_B = 1
FIRST_TEST = 2
TOTAL_PREFIX = "total_"  # of the columns that hold a run's mean total per step, by metric


@attrs.frozen(kw_only=True)
class ABTestDesign:
    """The design of an A/B test. `ABTest` documents the fields, but for the plan's `traffic`."""

    definition_file: ClassVar[str] = AB_TEST_FILE

    a: str
    b: str
    objective: str
    lower_is_better: bool
    designs: list[tuple[str, float]]
    lengths: list[int]
    first_step: int
    before: int
    consumers: int | None
    period: int | None
    traffic: TrafficProfile | None = None

    @property
    def labels(self) -> list[str]:
        tests = [f"{DESIGN_LABELS[design]}, split {split}" for design, split in self.designs]
        return ["all A", "all B", *tests]


def list_period_pairs(window: Window, period: int) -> list[int]:
    """Return the first step of each pair of switchback periods that lies within `window`."""
    starts = range(1, window.last - 2 * period + 2, 2 * period)
    return [start for start in starts if start >= window.first]
