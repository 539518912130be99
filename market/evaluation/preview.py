"""What each strategy would show one consumer, beside what they have bought."""

from collections.abc import Mapping
from typing import Annotated, Any

import attrs
import numpy as np
import polars as pl

from market.config.loading import ScenarioLike, load_scenario
from market.config.overrides import reject_unused_overrides
from market.config.schema import Scenario
from market.data.ids import normalize_ids
from market.evaluation.labels import split_labels
from market.log.events import get_display_ids
from market.log.reader import Log
from market.simulation.run_config import RunConfig, build_run_config, list_strategy_names
from market.simulation.simulation import Simulation, get_state
from strategies._utils.arrays import EMPTY, make_read_only
from strategies._utils.errors import InputError, truncate_repr, wrap_errors
from strategies._utils.validation import Range, validate_value
from strategies.spec import Schedule


@attrs.frozen(eq=False, kw_only=True)
class SlatePreview:
    """The result of `preview_slates`. Both tables have an item's `item, title, category, price`.

    Attributes:
        consumer: The shop's id of the consumer, or their index in a synthetic market.
        step: The step on which the slates were served.
        purchases: Each item that they bought before that step, the latest first, with its
            `purchase_count` and the `last_step` on which they bought it.
        slates: Each `strategy` and `rank`, with the item's `purchase_count`, and whether the site's
            `fallback` filled the position.
        strategies: The label of each strategy, including one whose slate is empty.
    """

    consumer: str
    step: int
    purchases: pl.DataFrame
    slates: pl.DataFrame
    strategies: list[str]


def preview_slates(
    scenario: ScenarioLike,
    strategies: Any,
    *,
    consumer: int | str | None = None,
    step: int | None = None,
    seed: int = 0,
    values: Mapping[str, Any] | None = None,
) -> SlatePreview:
    """Return the home page that each strategy would serve to one consumer in a run.

    Args:
        scenario: A bundled scenario's name, a TOML file or a `Scenario`.
        strategies: A list of specs, classes or objects, or a dict of them by label.
        consumer: The shop's id, or an index in a synthetic market. By default, a consumer with the
            median number of purchases.
        step: The step on which the site switches from the scenario's strategy to each of
            `strategies`. By default it is 1 in a fitted market, where the real history ends, and
            otherwise the last.
        seed: The seed of the run.
        values: Overrides by dotted key, as with `--set`.

    Raises:
        InputError: If an argument is invalid, or the consumer is not in the market on that step.
    """
    configs = _build_configs(load_scenario(scenario), strategies, values or {})
    scenario = next(iter(configs.values())).scenario
    if scenario.site.placement != "home":  # a slate there depends on the rest of the visit
        raise InputError(
            f"only the home page can be previewed, but site.placement is "
            f"{scenario.site.placement!r}; set it to home"
        )
    if step is None:
        step = 1 if scenario.fitted else scenario.steps
    step = validate_value("step", step, Annotated[int, Range(1, scenario.steps)])
    slates = []
    for label, config in configs.items():
        simulation = Simulation(_delay_schedule(config, step), seed=seed)
        log = simulation.run(until=step - 1)  # the same events under every configuration
        index, consumer_id = _select_consumer(simulation, consumer)
        slate = _serve_home_page(simulation, index)
        slates.append(slate.select(pl.lit(label).alias("strategy"), pl.all()))

    items = log.items.select(
        index="item",
        item=get_display_ids(log.items),
        title=pl.col("title") if "title" in log.items else pl.lit(None, pl.String),
        category=pl.col("category").cast(pl.String),
        price=pl.lit(simulation.world.items.price, pl.Float64),
    )

    def describe_items(rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.rename({"item": "index"})
        return items.join(rows, "index", maintain_order="right").drop("index")

    purchases = count_purchases(log, index, step)
    rows = pl.concat(slates).join(purchases, "item", "left", maintain_order="left")
    rows = describe_items(rows.drop("last_step").fill_null(0))
    return SlatePreview(
        consumer=consumer_id,
        step=step,
        purchases=describe_items(purchases),
        slates=rows.select("strategy", "rank", pl.exclude("strategy", "rank")),
        strategies=list(configs),
    )


def count_purchases(log: Log, consumer: int, step: int) -> pl.DataFrame:
    """Return each `item` that `consumer` bought before `step`, the latest first.

    The other columns are `purchase_count` and `last_step`, which is at most 0 for a prior purchase.
    """
    purchases = log.scan("purchases").filter(pl.col("step") < step, consumer=consumer)
    counts = purchases.group_by("item").agg(
        purchase_count=pl.len().cast(pl.Int64), last_step=pl.coalesce("prior_step", "step").max()
    )
    return counts.sort("last_step", "purchase_count", "item", descending=True).collect()


def select_typical_consumer(log: Log, candidates: pl.Series, step: int) -> int:
    """Return the one of `candidates` with the median number of purchases before `step`.

    Those with no purchase count only if none has any, since every strategy treats them alike.
    """
    is_selected = pl.col("consumer").is_in(candidates.to_list()) & (pl.col("step") < step)
    counts = log.scan("purchases").filter(is_selected).group_by("consumer").len()
    buyers = counts.sort("len", "consumer").collect()["consumer"]
    return int(buyers[len(buyers) // 2] if len(buyers) else candidates[0])


def _build_configs(
    scenario: Scenario, strategies: Any, overrides: Mapping[str, Any]
) -> dict[str, RunConfig]:
    """Return the run of each strategy, by label."""
    configs = {}
    for label, strategy in zip(*split_labels(strategies), strict=True):
        label = label or str(Schedule.of(strategy))
        if label in configs:
            raise InputError(f"{label} is in strategies twice; give one of them a label")
        configs[label] = build_run_config(scenario, strategy, overrides)
    if not configs:
        raise InputError("strategies is empty; name at least one strategy")
    schedules = [config.schedules[None] for config in configs.values()]
    reject_unused_overrides(overrides, list_strategy_names(schedules, scenario.strategies))
    return configs


def _delay_schedule(config: RunConfig, step: int) -> RunConfig:
    """Let the scenario's strategy serve before `step`, so that all strategies get one history."""
    if step == 1:
        return config
    earlier_stages = tuple(
        stage
        for stage in Schedule.of(config.scenario.site.strategy).stages
        if stage.condition != "step" or stage.threshold < step
    )
    schedule = Schedule(earlier_stages).then(config.schedules[None], step=step)
    return RunConfig(config.scenario, {None: schedule})


def _select_consumer(simulation: Simulation, consumer: int | str | None) -> tuple[int, str]:
    """Return the index and the id of a consumer who can visit on the next step."""
    step = simulation.step + 1
    population = simulation.world.consumers
    ids = get_display_ids(simulation.log.consumers)
    if population.labels is not None:
        ids = pl.Series(population.labels, dtype=pl.String).fill_null(ids)
    is_present = population.active & (population.joined <= step)
    if consumer is None:
        if not is_present.any():
            raise InputError(f"no consumer is in the market on step {step}; choose another step")
        candidates = pl.Series(np.flatnonzero(is_present))
        index = select_typical_consumer(simulation.log, candidates, step)
        return index, ids[index]

    key = normalize_ids(pl.Series([str(consumer)])).item()
    match = normalize_ids(ids).index_of(key)
    if match is None:
        hint = f"the ids run from 0 to {len(ids) - 1}"
        if fitted := simulation.scenario.fitted:
            labels = pl.Series(fitted.parameters.dataset.consumer_labels, dtype=pl.String)
            hint = f"the history's ids look like {truncate_repr(labels[0])}"
            if key in normalize_ids(labels):
                hint = f"it is not in the sample, so set consumers.count to {len(labels)}"
        raise InputError(f"this market has no consumer {truncate_repr(consumer)}; {hint}")
    if not is_present[match]:
        raise InputError(f"consumer {ids[match]} is not in the market on step {step}")
    return match, ids[match]


def _serve_home_page(simulation: Simulation, consumer: int) -> pl.DataFrame:
    """Begin the next step, and return the `rank`, `item` and `fallback` of the consumer's slate.

    The consumer joins the step's visitors, because a strategy's random numbers can depend on the
    whole batch. The run cannot continue afterwards.
    """
    state = get_state(simulation)
    with wrap_errors(f"step {simulation.step + 1}"):
        requests = state.open_requests(state.begin_step())
        consumers = make_read_only(np.union1d(requests.consumers, [consumer]))
        context = make_read_only(np.full(len(consumers), EMPTY))
        requests = attrs.evolve(requests, consumers=consumers, context=context)
        served = state.router.serve(requests, None, fallback=True)
    row = np.searchsorted(consumers, consumer)
    slate = pl.DataFrame({"item": served.items[row], "fallback": served.fallback[row]})
    slate = slate.with_row_index("rank", 1).cast({"rank": pl.Int32, "item": pl.Int32})
    return slate.filter(pl.col("item") != EMPTY)
