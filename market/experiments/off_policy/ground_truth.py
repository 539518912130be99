"""One run of an off-policy study: a target's estimates from a simulated log, and the truth."""

from contextlib import suppress
from pathlib import Path

import attrs
import polars as pl

from market.evaluation.estimators import ESTIMATE_SCHEMA, estimate_policy_value
from market.evaluation.logged_feedback import (
    Form,
    LoggedFeedback,
    Reward,
    add_rewards,
    scan_first_pages,
)
from market.evaluation.offline import offline
from market.evaluation.target_policy import TargetPolicy
from market.log.reader import Log
from market.log.writer import LogWriter
from market.measures.aggregation import Window
from market.model.random_streams import Draws
from market.simulation.fallback import MAX_FALLBACK_SHARE
from market.simulation.run_config import RunConfig, create_runners
from market.simulation.simulation import Simulation, get_state
from strategies._utils.errors import InputError, prefix_errors

_VALUES_SCHEMA = ESTIMATE_SCHEMA | dict.fromkeys(["same_requests", "deployed", "ndcg"], pl.Float64)


def simulate_target(
    logger_config: RunConfig,
    reward: Reward | None,
    form: Form | None,
    window: Window,
    target_config: RunConfig,
    seed: int,
    output_directory: Path,
) -> None:
    """Evaluate one target on one seed, and save its deployed run with the results as details."""
    schedule = target_config.schedules[None]
    k = target_config.scenario.site.slate
    # The deployed fork needs the parameters that the target's scenario gives the target.
    defaults = logger_config.scenario.strategies | target_config.scenario.strategies
    scenario = attrs.evolve(logger_config.scenario, strategies=defaults)
    logger_config = attrs.evolve(logger_config, scenario=scenario)
    logger_log = Simulation(logger_config, seed=seed).run(until=window.last)
    with prefix_errors(f"the log of {logger_config.schedules[None]}"):
        feedback = LoggedFeedback.from_log(logger_log, reward, form, window)

    simulation = Simulation(logger_config, seed=seed)
    simulation.run(until=window.first - 1)
    deployment = simulation.fork()
    deployment.switch(schedule)
    deployed_log = deployment.run()

    # Repeat the logger's run. At each step, a discarded fork shows the target's slates.
    (runner,) = create_runners(scenario, schedule)
    target = TargetPolicy(runner, feedback, k, Draws(str(seed)))
    step_totals: list[pl.DataFrame] = []
    while (requests := simulation.requests()) and requests.step <= window.last:
        step = requests.step
        if not step_totals:
            runner.attach(get_state(simulation).choices, requests.history)
        fork = simulation.fork()
        fork.answer(target.request_slates(requests.history, step), fallback=False)
        step_totals.append(_sum_rewards(fork.run(until=step), feedback.reward, Window(step, step)))
        simulation.run(until=step)

    ndcg = None
    with suppress(InputError):  # too few purchases, or the strategy needs more than a log holds
        ndcg = offline(logger_log, [schedule], k=k)["ndcg"][0]
    deployed_totals = _sum_rewards(deployed_log, feedback.reward, window)
    values = estimate_policy_value(str(schedule), feedback, target).with_columns(
        same_requests=_get_reward_per_impression(pl.concat(step_totals), feedback),
        deployed=_get_reward_per_impression(deployed_totals, feedback),
        ndcg=ndcg,
    )
    if target.fallback_share > MAX_FALLBACK_SHARE:  # every figure would describe the fallback
        figures = ["estimate", "low", "high", "same_requests", "deployed", "ndcg"]
        values = values.with_columns(**dict.fromkeys(figures))
    manifest = deployed_log.manifest
    manifest.details = manifest.details | {"off_policy": values.to_dicts()}
    LogWriter.copy_from_log(deployed_log, output_directory)


def read_target_values(log: Log) -> pl.DataFrame:
    """Return the results that `simulate_target` saved with `log`, with a row per estimator."""
    return pl.DataFrame(log.manifest.details["off_policy"], _VALUES_SCHEMA)


def _sum_rewards(log: Log, reward: Reward, window: Window) -> pl.DataFrame:
    """Return one row with the total `reward` of first pages in `window`, and the `visits`."""
    visit_count = log.scan("visits").select(window.predicate.sum()).collect().item()
    impressions = add_rewards(log, scan_first_pages(log, window), reward)
    return impressions.select(pl.sum("reward"), visits=visit_count).collect()


def _get_reward_per_impression(totals: pl.DataFrame, feedback: LoggedFeedback) -> float | None:
    """Divide by the logger's impressions per visit, so that showing fewer items cannot win."""
    reward, visit_count = totals.sum().row(0)
    if not visit_count:
        return None
    return float(reward / visit_count * len(feedback.steps) / len(feedback.rewards))
