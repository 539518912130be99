"""Off-policy evaluation on a saved log, simulated or imported."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from market.config.overrides import reject_unused_overrides, split_overrides
from market.evaluation.estimators import estimate_policy_value
from market.evaluation.logged_feedback import Form, LoggedFeedback, Reward
from market.evaluation.target_policy import TargetPolicy
from market.formatting import format_number
from market.log.reader import Log
from market.measures.aggregation import Window, WindowLike
from market.measures.base import is_simulated
from market.model.random_streams import Draws
from market.simulation.histories import HistoryReplay
from market.simulation.serving import StrategyRunner
from strategies._utils.errors import InputError, prefix_errors
from strategies.base import validate_strategy
from strategies.spec import Schedule, get_strategy_names

# Of the impressions, for a target that learns. Below a half, so that two steps do not suffice.
MAX_UNTRAINED_SHARE = 0.4


def evaluate_on_log(
    log: Log,
    targets: Sequence[Any],
    reward: Reward | None,
    form: Form | None,
    overrides: Mapping[str, Any],
    window: WindowLike,
    labels: Sequence[str | None],
) -> pl.DataFrame:
    """Estimate each target's reward per impression on the requests of `log`.

    Args:
        log: A log with propensities.
        targets: The strategies to evaluate, as specs, classes or objects.
        reward: As for `LoggedFeedback.from_log`.
        form: As for `LoggedFeedback.from_log`.
        overrides: The targets' parameters by dotted key, such as `user-cf.neighbors`.
        window: The first and last step to evaluate. Targets also learn from earlier steps.
        labels: The label of each target, or None where its spec is shown.

    Returns:
        A row of `ESTIMATE_SCHEMA` for each target and estimator. A withheld estimate is null.
    """
    schedules = parse_targets(targets)
    strategy_names = get_strategy_names(schedules)
    scenario_overrides, parameters = split_overrides(overrides, strategy_names)
    if scenario_overrides:
        key = next(iter(scenario_overrides))
        raise InputError(f"{key} is a scenario's key, and this is a log")
    reject_unused_overrides(overrides, strategy_names)
    defaults = log.manifest.scenario.get("strategies", {})
    fallback = log.manifest.scenario.get("site", {}).get("fallback", "random")
    runners = [
        StrategyRunner(schedule.with_parameters(parameters).stages[0], defaults, fallback)
        for schedule in schedules
    ]
    with prefix_errors(f"the log of {log.manifest.name}"):
        steps = Window.from_bounds(window, log.last_step)
        logged = LoggedFeedback.from_log(log, reward, form, steps)

    estimates = []
    for runner, label in zip(runners, labels, strict=True):
        replay = HistoryReplay(log)
        with prefix_errors(f"{runner.label}, on a log, which holds no true tastes"):
            validate_strategy(runner.strategy, replay.advance_to(1))
        target = TargetPolicy(runner, logged, log.manifest.slate, Draws(str(log.manifest.seed)))
        for step in np.unique(logged.steps).tolist():
            target.request_slates(replay.advance_to(step), step)
        rows = estimate_policy_value(label or runner.label, logged, target)
        untrained_share = target.untrained_count / len(logged.rewards)
        if untrained_share > MAX_UNTRAINED_SHARE and target.is_learner(
            replay.advance_to(steps.last + 1)
        ):
            rows = rows.with_columns(withheld=pl.lit(_format_untrained(log, untrained_share)))
        estimates.append(rows)
    masked_columns = pl.when(pl.col("withheld").is_null()).then(pl.col("estimate", "low", "high"))
    return pl.concat(estimates).with_columns(masked_columns)


def parse_targets(targets: Iterable[Any]) -> list[Schedule]:
    """Parse each target as a schedule of one stage.

    Raises:
        InputError: If there is no target, or one has several stages or is a duplicate.
    """
    schedules = [Schedule.of(target) for target in targets]
    if not schedules:
        raise InputError("name one or more targets: the strategies whose value is to be estimated")
    for index, schedule in enumerate(schedules):
        if len(schedule.stages) > 1:
            raise InputError(f"{schedule} is a schedule, but a target is a single strategy")
        if str(schedule) in map(str, schedules[:index]):
            raise InputError(f"{schedule} is a target twice")
    return schedules


def _format_untrained(log: Log, untrained_share: float) -> str:
    """Return the reason to withhold the estimates of a target that had nothing to learn from."""
    if is_simulated(log):
        remedy = "simulate more steps"
    elif step_length := log.manifest.details.get("step"):
        remedy = "import a longer log" if step_length == "1h" else "import the log with --step 1h"
    else:
        remedy = "import the log with --time"
    share = format_number(untrained_share, percent=True)
    return (
        f"it learns from earlier steps, and {share} of the impressions have no earlier step with "
        f"a click or purchase; {remedy}"
    )
