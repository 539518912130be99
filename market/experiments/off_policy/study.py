"""Running off-policy estimators on a saved log, or as a study in a scenario."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import polars as pl

from market.config.loading import ScenarioLike, load_scenario, scenarios
from market.evaluation.labels import split_labels
from market.evaluation.logged_feedback import Form, Reward
from market.evaluation.off_policy import evaluate_on_log, parse_targets
from market.experiments.off_policy.analysis import OffPolicyAnalysis, OffPolicyDesign
from market.experiments.off_policy.ground_truth import read_target_values, simulate_target
from market.experiments.off_policy.verdict import format_verdict
from market.experiments.result import Experiment, ExperimentResult
from market.experiments.runner import (
    RunOptions,
    build_condition_config,
    reject_routing_overrides,
    run_experiment,
    validate_overrides,
)
from market.experiments.storage import STORED_KEYS, load_result
from market.log.reader import Log, LogLike, read_log
from market.log.schema import MANIFEST_FILE
from market.measures.aggregation import Window, WindowLike
from strategies._utils.errors import InputError
from strategies.spec import Schedule


class OffPolicyStudy(Experiment[OffPolicyDesign]):
    """The result of `ope` in a scenario.

    Attributes:
        logger: The strategy that served the logs.
        targets: The strategies whose values were estimated.
        estimators: The names of the estimators.
        window: The first and the last step that were evaluated.
        values: The estimates and true values of each seed. `cell` indexes `targets`.
    """

    def __init__(self, result: ExperimentResult[OffPolicyDesign]) -> None:
        super().__init__(result)
        self._analysis = OffPolicyAnalysis(result)
        self.logger: str = result.design.logger
        self.targets: list[str] = result.design.targets
        self.estimators: list[str] = self._analysis.estimators
        self.window: list[int] = result.design.window
        self.values: pl.DataFrame = result.values.rename({"condition": STORED_KEYS["condition"]})

    @property
    def truths(self) -> pl.DataFrame:
        """For each target, both true values, their difference and the offline score."""
        return self._analysis.truths

    @property
    def summary(self) -> pl.DataFrame:
        """Each estimator's bias, error and coverage, for each true value and target."""
        return self._analysis.summary

    @property
    def winners(self) -> pl.DataFrame:
        """How often each estimator, and the offline score, ranks the true winner first."""
        return self._analysis.winners

    @property
    def verdict(self) -> str:
        """The true values in words, and how well the estimators recover them."""
        return format_verdict(self._analysis)


def ope(
    source: LogLike | ScenarioLike,
    *strategies: Any,
    reward: Reward | None = None,
    form: Form | None = None,
    values: Mapping[str, Any] | None = None,
    window: WindowLike = None,
    **study: Any,
) -> pl.DataFrame | OffPolicyStudy:
    """Estimate what other strategies would earn per impression on a visit's first page.

    Args:
        source: A log with propensities, or a scenario.
        *strategies: The targets, one by one, in lists or in dicts by label. In a scenario, the
            logger comes first.
        reward: What an impression earns. By default clicks, or purchases if there are none.
        form: What a position's reward may depend on: its own item (`position`), the items above
            it too (`cascade`), or the whole `slate`. By default, the first that the log's
            propensities and choice models allow.
        values: Overrides by dotted key, as with `--set`.
        window: The first and the last step to evaluate.
        **study: In a scenario, `seeds`, `jobs`, `scheduler`, `fresh`, `resume` and `out`, as
            for `compare`.

    Returns:
        For a log, a row for each target and estimator. For a scenario, a study of the estimators.
    """
    specs: list[Any] = []
    labels: list[str | None] = []
    for entry in strategies:
        is_collection = type(entry) in (list, tuple, dict)
        entry_labels, entry_specs = split_labels(entry if is_collection else [entry])
        labels += entry_labels
        specs += entry_specs
    overrides = values or {}
    if is_log(source):
        if study:
            raise InputError(f"{next(iter(study))} is for a study of a scenario, and this is a log")
        log = read_log(cast(LogLike, source))
        return evaluate_on_log(log, specs, reward, form, overrides, window, labels)
    if len(specs) < 2:
        raise InputError("in a scenario, name the logger and then one or more targets")

    scenario = load_scenario(cast(ScenarioLike, source))
    schedules = [Schedule.of(specs[0]), *parse_targets(specs[1:])]
    reject_routing_overrides(overrides)
    validate_overrides(overrides, scenario, schedules)
    logger_config, *configs = (
        build_condition_config(scenario, schedule, overrides) for schedule in schedules
    )
    steps = Window.from_bounds(window, logger_config.scenario.steps)
    logger, *targets = (
        label or str(config.schedules[None])
        for label, config in zip(labels, [logger_config, *configs], strict=True)
    )
    design = OffPolicyDesign(logger=logger, targets=targets, window=list(steps))
    return run_experiment(
        logger_config.scenario,
        design,
        configs,
        RunOptions(**study),
        measure=read_target_values,
        analyze=OffPolicyStudy,
        simulate=partial(simulate_target, logger_config, reward, form, steps),
    )


def read_ope(folder: str | Path) -> OffPolicyStudy:
    """Open the off-policy study that `ope` saved in `folder`."""
    return OffPolicyStudy(load_result(folder, OffPolicyDesign))


def is_log(source: LogLike | ScenarioLike) -> bool:
    """Check whether `source` names a log. An installed scenario wins over another directory."""
    if not isinstance(source, str | Path):
        return isinstance(source, Log)
    directory = Path(source)
    if (directory / MANIFEST_FILE).is_file():
        return True
    return directory.is_dir() and source not in scenarios()
