"""Tuning a strategy: a search made of studies, and one more study on held-out seeds."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import attrs
import polars as pl

from market.config.loading import ScenarioLike, load_scenario
from market.experiments.comparison.compare import prepare_study
from market.experiments.comparison.sampling import SEEDS_PER_BLOCK
from market.experiments.comparison.study import Study, get_analysis
from market.experiments.execution.dispatch import (
    AllRunsFailedError,
    RunDispatcher,
    invalidate_runs,
    resolve_seeds,
)
from market.experiments.execution.run_cache import RunDescription
from market.experiments.runner import RunOptions, resolve_objective
from market.experiments.storage import TUNING_FILE, lock_directory
from market.experiments.tuning.result import HELD_OUT_DIRECTORY, Tuning, save_tuning
from market.experiments.tuning.space import Setting, apply_setting, build_ranges
from market.experiments.tuning.trials import SearchRecord, Trial, TrialState
from market.experiments.tuning.verdict import TUNED_LABEL, UNTUNED_LABEL
from market.measures.aggregation import WindowLike
from market.measures.registry import BUILTIN_METRICS
from market.simulation.run_config import build_final_run_config, load_user_code
from strategies._utils.errors import InputError, RunError
from strategies._utils.validation import Range, validate_value
from strategies.spec import Schedule

# Far from the seeds of any later study of the winner, and at the start of a Sobol block, so that
# the first 2, 4, 8, ... seeds draw balanced assumptions.
FIRST_SEARCH_SEED = 1000 * SEEDS_PER_BLOCK
SEARCH_DIRECTORY = "search"
_NO_VALUE_REASON = (
    "either the runs have none, or the site's fallback filled most positions, "
    "which more steps or a smaller site.slate usually prevents"
)


def tune_strategy(
    scenario: ScenarioLike,
    strategy: Any,
    parameters: Mapping[str, tuple[float, float]],
    *,
    trials: int = 32,
    search_seeds: int = 8,
    values: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 10,
    objective: Any = None,
    window: WindowLike = None,
    sensitivity: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
) -> Tuning:
    """Search for a strategy's best parameters, and measure their gain on held-out seeds.

    It needs the extra `tune`. The arguments that are not described here are those of `compare`.

    Args:
        scenario: A bundled scenario's name, a TOML file or a `Scenario`.
        strategy: A spec, a class or a schedule. As given, it is the baseline of the gain.
        parameters: The least and the greatest value of each parameter. A later stage's parameter
            goes by its dotted key, such as `user-cf.neighbors`.
        trials: The number of settings to try.
        search_seeds: The number of seeds of a trial that is not stopped early.
        seeds: The held-out seeds, as a count from 0 or themselves.

    Raises:
        InputError: If Optuna is not installed, or an argument is invalid.
        RunError: If no trial has a value on every search seed.
    """
    if not find_spec("optuna"):
        raise InputError("the package 'optuna' is not installed; run pip install optuna")
    from market.experiments.tuning.search import run_search  # which imports Optuna

    trial_count = validate_value("trials", trials, Annotated[int, Range(1, 10_000)])
    seed_count = validate_value("search_seeds", search_seeds, Annotated[int, Range(1, 1000)])
    search_seed_list = list(range(FIRST_SEARCH_SEED, FIRST_SEARCH_SEED + seed_count))
    held_out_seeds = resolve_seeds(seeds)
    if len(held_out_seeds) < 2:
        raise InputError(f"seeds must be two or more for an interval, got {held_out_seeds}")
    if shared_seeds := set(held_out_seeds) & set(search_seed_list):
        raise InputError(f"seeds must be held out, but the search uses {min(shared_seeds)}")

    # User code is loaded once, so that editing it cannot change a search in progress.
    scenario = load_scenario(scenario)
    overrides = values or {}
    schedule = load_user_code(Schedule.of(strategy))
    config = build_final_run_config(scenario, schedule, overrides)
    ranges = build_ranges(config.scenario, config.schedules[None], parameters, overrides)
    metric = resolve_objective(config.scenario, objective or overrides.get("objective"))
    prepare = partial(
        prepare_study,
        scenario,
        overrides=overrides,
        objective=objective if metric.name in BUILTIN_METRICS else metric,
        window=window,
        sensitivity=sensitivity,
    )
    # These two calls reject any other invalid argument before anything is written.
    prepare([schedule])
    RunDispatcher([config], held_out_seeds, jobs, scheduler, fresh, resume)

    with lock_directory(out, TUNING_FILE) as (directory, _):
        # The studies below reuse each other's runs, so stale runs are invalidated once, here.
        if fresh or (RunDescription(config).has_user_code and not resume):
            invalidate_runs(directory / SEARCH_DIRECTORY)
            invalidate_runs(directory / HELD_OUT_DIRECTORY)
        options = RunOptions(jobs=jobs, scheduler=scheduler, resume=True)
        evaluator = _TrialEvaluator(
            partial(prepare, is_screening=True),
            schedule,
            attrs.evolve(options, out=directory / SEARCH_DIRECTORY),
            search_seed_list,
        )
        finished_trials = run_search(
            ranges,
            evaluator.evaluate_settings,
            trial_count=trial_count,
            seed_count=seed_count,
            lower_is_better=metric.lower_is_better,
        )
        complete_trials = [trial for trial in finished_trials if trial.state is TrialState.COMPLETE]
        if not complete_trials:
            reason = next(iter(evaluator.failures), _NO_VALUE_REASON)
            raise RunError(f"no trial gave a value of {metric.name} on every seed: {reason}")
        select_best = min if metric.lower_is_better else max
        best_trial = select_best(complete_trials, key=lambda trial: trial.mean)

        tuned_schedule = apply_setting(schedule, best_trial.setting)
        study = prepare({UNTUNED_LABEL: schedule, TUNED_LABEL: tuned_schedule})(
            attrs.evolve(
                options,
                seeds=held_out_seeds,
                out=directory / HELD_OUT_DIRECTORY if out else None,
                progress_title="held-out seeds",
            )
        )
        search = SearchRecord(
            strategy=str(schedule),
            ranges=ranges,
            seeds=search_seed_list,
            best_trial=best_trial.number,
            failures=list(evaluator.failures),
        )
        tuning = Tuning(
            search,
            _tabulate_trials(finished_trials, schedule),
            study,
            directory if out else None,
            evaluator.reused_count + study.reused,
        )
        save_tuning(tuning, directory)
    return tuning


@attrs.define
class _TrialEvaluator:
    """Evaluates trials as a study, which reuses their runs on fewer seeds.

    Attributes:
        failures: The distinct messages of failed runs, as keys in order.
        reused_count: The number of runs that an earlier command finished.
    """

    prepare: Callable[[list[Schedule]], Callable[[RunOptions], Study]]
    schedule: Schedule
    options: RunOptions
    seeds: list[int]
    failures: dict[str, None] = attrs.field(factory=dict)
    reused_count: int = 0
    _finished_runs: set[str] = attrs.field(factory=set)

    def evaluate_settings(
        self, settings: list[Setting], seed_count: int, title: str
    ) -> list[float]:
        """Return each setting's mean over the first `seed_count` seeds, or NaN if any has none."""
        schedules = [apply_setting(self.schedule, setting) for setting in settings]
        by_spec = {str(schedule): schedule for schedule in schedules}  # proposals can repeat
        options = attrs.evolve(self.options, seeds=self.seeds[:seed_count], progress_title=title)
        try:
            analysis = get_analysis(self.prepare(list(by_spec.values()))(options))
        except AllRunsFailedError as error:
            self.failures[f"{'; '.join(by_spec)}: {error}"] = None
            return [math.nan] * len(settings)
        result = analysis.result
        finished_runs = {run.directory for run in result.runs if not run.error}
        self.reused_count += result.reused_count - len(finished_runs & self._finished_runs)
        self._finished_runs |= finished_runs
        self.failures |= dict.fromkeys(result.failures)
        means = analysis.get_run_values(analysis.objective).mean(axis=1).tolist()
        return [means[list(by_spec).index(str(schedule))] for schedule in schedules]


def _tabulate_trials(trials: list[Trial], schedule: Schedule) -> pl.DataFrame:
    rows = [
        {
            "trial": trial.number,
            "spec": str(apply_setting(schedule, trial.setting)),
            **trial.setting,
            "state": trial.state.value,
            "seeds": trial.seed_count,
            "mean": trial.mean,
            "first_mean": trial.means[min(trial.means)],
        }
        for trial in trials
    ]
    return pl.DataFrame(rows).fill_nan(None)
