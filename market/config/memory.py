"""The estimate of a run's peak memory, so that a run that cannot fit is rejected before it starts.

This module covers every term that is linear in a size. A taste, choice, dynamic or strategy has a
`memory_needs` method only for a product of two sizes that the user sets.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import attrs

from market.config.schema import Scenario
from market.formatting import format_number
from strategies._utils.errors import InputError, RunError
from strategies.memory import (
    MemoryRequirements,
    RunSize,
    get_memory_limit,
    get_memory_requirements,
    sum_requirements,
)

# Peak bytes, which `python -m benchmarks memory` compares with measurements.
INTERPRETER_BYTES = 270e6  # Python with its libraries
BYTES_PER_CONSUMER = 150
BYTES_PER_ITEM = 100
BYTES_PER_PURCHASE = 130
BYTES_PER_STEP_PAGE = 1000
BYTES_PER_STEP_IMPRESSION = 120
BYTES_PER_LOGGED_IMPRESSION = 28
BYTES_PER_FEATURE_CELL = 24
DYNAMIC_BYTES_PER_ITEM = 50
STRATEGY_BYTES_PER_BATCH_CELL = 32
STRATEGY_BYTES_PER_PURCHASE = 70
# For each item feature, a strategy keeps a standardized copy, and a profile of each consumer.
STRATEGY_FEATURE_BYTES_PER_ITEM = 24
STRATEGY_FEATURE_BYTES_PER_CONSUMER = 16
PRODUCT_PAGES_PER_VISIT = 3  # approximately, under the default click model


@attrs.frozen
class MemoryEstimate:
    """The expected peak memory of one run.

    Attributes:
        requirements: Bytes, by the scenario keys that the user can lower to need fewer.
    """

    requirements: MemoryRequirements

    @classmethod
    def from_scenario(
        cls, scenario: Scenario, strategies: Iterable[tuple[object, int]], *, log_in_memory: bool
    ) -> "MemoryEstimate":
        """Estimate the memory of a run.

        Args:
            scenario: The scenario.
            strategies: Each strategy, with the last step that it serves.
            log_in_memory: Whether the log is kept in memory, and not written to a directory.
        """
        size = _estimate_size(scenario, scenario.steps)
        choices = [segment.choice for segment in scenario.nonempty_segments.values()]
        components = [scenario.taste, *choices, *scenario.dynamics.values()]
        return cls(
            sum_requirements(
                _estimate_engine_memory(scenario, size, log_in_memory=log_in_memory),
                _estimate_feature_memory(scenario, size),
                *(get_memory_requirements(component, size) for component in components),
                *(
                    _estimate_strategy_memory(strategy, scenario, last_step)
                    for strategy, last_step in strategies
                ),
            )
        )

    @property
    def total_bytes(self) -> float:
        return INTERPRETER_BYTES + sum(self.requirements.values())

    @property
    def advice(self) -> str:
        """The advice in an error message, which names the keys of the largest requirement."""
        return f"lower {max(self.requirements, key=self.requirements.__getitem__)}"

    def count_concurrent_runs(self) -> int:
        """Return the number of such runs that fit in memory together, and at least 1."""
        return max(1, int(get_memory_limit() // self.total_bytes))

    def validate(self) -> None:
        """Raise `InputError` if the estimate exceeds the memory that this process may use."""
        limit = get_memory_limit()
        if self.total_bytes > limit:
            # Rounded in opposite directions, so that the two figures are never equal.
            required_gigabytes = math.ceil(self.total_bytes / 1e8) / 10
            limit_gigabytes = math.floor(limit / 1e8) / 10
            raise InputError(
                f"the run needs about {format_number(required_gigabytes, 1)} GB of memory, "
                f"but the limit is {format_number(limit_gigabytes, 1)} GB; {self.advice}"
            )

    @contextmanager
    def explain_memory_errors(self) -> Iterator[None]:
        """Convert a `MemoryError` inside the block to a `RunError` that includes `advice`."""
        try:
            yield
        except MemoryError:
            raise RunError(f"out of memory; {self.advice}") from None
        except RunError as error:
            if not isinstance(error.__cause__, MemoryError):
                raise
            raise RunError(f"out of memory ({error}); {self.advice}") from None


def _estimate_engine_memory(
    scenario: Scenario, size: RunSize, *, log_in_memory: bool
) -> MemoryRequirements:
    placements = scenario.site.placements
    pages = {name: PRODUCT_PAGES_PER_VISIT if name == "product" else 1 for name in placements}
    impressions = {name: pages[name] * page.slate for name, page in placements.items()}
    step_pages = size.visitors * sum(pages.values())
    step_impressions = size.visitors * sum(impressions.values())
    logged_impressions = scenario.steps * step_impressions if log_in_memory else 0
    item_bytes = BYTES_PER_ITEM + DYNAMIC_BYTES_PER_ITEM * len(scenario.dynamics)
    largest = max(impressions, key=impressions.__getitem__)
    slate_key = "site.slate" if largest == "home" else f"site.{largest}.slate"
    return {
        "consumers.count": size.consumers * BYTES_PER_CONSUMER + step_pages * BYTES_PER_STEP_PAGE,
        "items.count": size.items * item_bytes,
        "steps or consumers.count": size.purchases * BYTES_PER_PURCHASE,
        f"{slate_key} or consumers.count": step_impressions * BYTES_PER_STEP_IMPRESSION,
        "steps, or write the log to a directory": logged_impressions * BYTES_PER_LOGGED_IMPRESSION,
    }


def _estimate_feature_memory(scenario: Scenario, size: RunSize) -> MemoryRequirements:
    """Estimate the feature matrices, and the state of one strategy that reads the item features."""
    n_item_features = size.listed_features
    if scenario.items.feature_noise is not None:
        n_item_features = n_item_features or size.dimensions
    n_consumer_features = 0 if scenario.consumers.feature_noise is None else size.dimensions
    item_bytes = n_item_features * (BYTES_PER_FEATURE_CELL + STRATEGY_FEATURE_BYTES_PER_ITEM)
    consumer_bytes = n_consumer_features * BYTES_PER_FEATURE_CELL
    consumer_bytes += n_item_features * STRATEGY_FEATURE_BYTES_PER_CONSUMER
    return {
        "items.count": size.items * item_bytes,
        "consumers.count": size.consumers * consumer_bytes,
    }


def _estimate_strategy_memory(
    strategy: object, scenario: Scenario, last_step: int
) -> MemoryRequirements:
    """Take the maximum over ten steps, because a strategy may change its method as data grows."""
    candidates = []
    for step in sorted({math.ceil(last_step * tenths / 10) for tenths in range(1, 11)}):
        size = _estimate_size(scenario, step)
        linear_terms = {
            "items.count": size.batch_cells * STRATEGY_BYTES_PER_BATCH_CELL,
            "steps or consumers.count": size.purchases * STRATEGY_BYTES_PER_PURCHASE,
        }
        candidates.append(sum_requirements(linear_terms, get_memory_requirements(strategy, size)))
    return max(candidates, key=lambda requirements: sum(requirements.values()))


def _estimate_size(scenario: Scenario, steps: int) -> RunSize:
    """Return the expected size of the run after `steps` steps."""
    n_items = scenario.n_items
    population = scenario.consumers.include_arrivals(scenario.steps)
    visitors = purchases = item_pairs = 0.0
    for segment in population.split_by_segment().values():
        buying = segment.purchase_probability
        visitors += segment.count * (buying + (1 - buying) * segment.browse_probability)
        active_steps = max(0, steps + 1 - segment.joins)
        per_consumer = segment.count_prior_ratings(n_items) + buying * segment.basket * active_steps
        distinct_items = min(per_consumer, n_items)
        purchases += segment.count * (per_consumer if segment.repeats else distinct_items)
        item_pairs += segment.count * distinct_items**2
    size = RunSize(
        consumers=population.count,
        items=n_items,
        visitors=visitors,
        slate=scenario.site.slate,
        steps=steps,
        purchases=purchases,
        item_pairs=item_pairs,
    )
    complete_size = getattr(scenario.taste, "complete_size", None)
    return complete_size(size) if complete_size else size
