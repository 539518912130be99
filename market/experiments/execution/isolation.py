"""Running user code in this process without sharing its state with the caller."""

from collections.abc import Callable
from typing import TypeVar

import attrs

from market.experiments.execution.run_cache import RunDescription
from market.experiments.execution.serialization import deserialize_job, serialize_job
from market.simulation.run_config import RunConfig
from strategies import registry
from strategies.spec import Schedule

Result = TypeVar("Result")


def isolate_schedule(schedule: Schedule) -> Schedule:
    """Return the schedule with its own copy of the user's code, for one arm of an A/B test."""
    stages = tuple(
        attrs.evolve(stage, loaded_strategy=registry.load_factory(stage))
        for stage in schedule.stages
    )
    with deserialize_job(serialize_job(stages)) as stage_copies:
        return Schedule(stage_copies)


def call_isolated(function: Callable[[RunConfig], Result], config: RunConfig) -> Result:
    """Return `function(config)`, leaving the state of the user's code in `config` unchanged."""
    description = RunDescription(config)
    imports = description.plugin_modules
    payload = serialize_job(config, imports, has_user_code=description.has_user_code)
    with deserialize_job(payload) as config_copy:
        return function(config_copy)
