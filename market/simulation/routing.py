"""The routing of each request to a strategy and a view of the history.

Scheduled switches, per-consumer switches, placements and A/B splits are all routing.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import attrs
import numpy as np

from market.model.outcome import Purchases
from market.model.random_streams import Draws
from market.simulation.choices import ChoiceDispatcher
from market.simulation.cpu_time import count_serving_time
from market.simulation.fallback import Fallback
from market.simulation.histories import Histories
from market.simulation.run_config import RunConfig
from market.simulation.serving import ServedSlates, StrategyRunner, apply_fallback
from strategies._utils.arrays import EMPTY, Ints
from strategies._utils.errors import InputError
from strategies.history import History
from strategies.session import Placement

# The log's strategy labels for slates that no single strategy made.
CALLER_LABEL = "caller"  # passed to `Simulation.answer`
INTERLEAVED_LABEL = "interleaved"  # merged from two arms


@attrs.frozen(eq=False, kw_only=True)
class Requests:
    """One round of page requests.

    Attributes:
        step: The current step.
        page: The number of the page within each visit, from 1. In the cart, that of the longest.
        placement: The kind of page: "home", "product" or "cart".
        consumers: The ids of the requesting consumers, ascending.
        context: For each consumer, the item whose page is requested, or else -1.
        k: The slate size.
        history: The history that a strategy would receive.
        draws: The round's random stream.
    """

    step: int
    page: int
    placement: Placement
    consumers: Ints
    context: Ints
    k: int
    history: History = attrs.field(repr=False)
    draws: Draws = attrs.field(repr=False)

    def __len__(self) -> int:
        return len(self.consumers)

    @property
    def rng(self) -> np.random.Generator:
        """The generator that a strategy would receive for this round."""
        return self.draws.of("strategy").generator()


@attrs.define
class Route:
    """The strategies that serve one arm, or all consumers if the site has no arms.

    Attributes:
        index: The index of the arm.
        arm: The name of the arm, or None.
        runners: A runner for each stage of the schedule.
        fixed_runners: The same for each placement that has a separate strategy.
        caller_fallback: Fills the empty positions of the slates that a script serves.
        current_stage: The stage of `runners` that serves, apart from per-consumer switches.
        logged_stages: The stages, or `CALLER_LABEL`, whose switch the log already has.
    """

    index: int
    arm: str | None
    runners: list[StrategyRunner]
    fixed_runners: dict[Placement, list[StrategyRunner]]
    caller_fallback: Fallback
    current_stage: int = 0
    logged_stages: set[int | str] = attrs.field(factory=set)

    @property
    def current_strategy(self) -> Any:
        """The strategy of `current_stage`."""
        return self.runners[self.current_stage].strategy


class Router:
    """Assigns consumers to arms and requests to strategies, and collects their slates.

    Attributes:
        arms: The names of the arms, or `[None]` if the site has none.
        arm_indices: The current arm of each consumer.
        routes: The route of each arm.
        histories: The views of the history.
        labels: The distinct labels of the strategies that have served so far.
        label_indices: For each visit of the current step, the label of its route's strategy.
        switches: The label and the arm of each strategy that started in the current step.
    """

    def __init__(self, config: RunConfig, choices: ChoiceDispatcher, draws: Draws) -> None:
        world = choices.world
        self._world = world
        self._choices = choices
        self._site = config.scenario.site
        self._draws = draws
        self._purchase_counts = np.zeros(world.n_consumers, np.int64)
        self._impression_counts = np.zeros(world.n_items, np.int64)
        self.arms = list(config.schedules)
        self._is_interleaved = self._site.interleaved and len(self.arms) > 1
        self.arm_indices = self._assign_arms()
        self.labels: list[str] = []
        self.label_indices = np.empty(0, np.int64)
        self.switches: list[tuple[str, str | None]] = []
        self.histories = Histories(config.scenario, world, self.arm_indices, len(self.arms), draws)
        self.routes = [
            Route(index, arm, runners, config.create_fixed_runners(), Fallback(self._site.fallback))
            for index, (arm, runners) in enumerate(config.create_runners().items())
        ]
        for route in self.routes:
            self._attach_runners(route, list(chain(route.runners, *route.fixed_runners.values())))

    @property
    def visit_arm_names(self) -> list[str | None]:
        """The arms' names in the table `visits`. An interleaved visit has no arm."""
        return [None if self._is_interleaved else arm for arm in self.arms]

    @property
    def consumer_arm_names(self) -> list[str | None]:
        """The arms' names in the table `consumers`. In a switchback, a consumer has no arm."""
        return [None if self._site.switchback else arm for arm in self.visit_arm_names]

    def switch_route(self, route: Route, runners: list[StrategyRunner]) -> None:
        """Append `runners` to the stages of `route`, and make the first of them current."""
        self._attach_runners(route, runners)
        route.current_stage = len(route.runners)
        route.runners += runners

    def begin_step(self) -> None:
        """Select the step's arm in a switchback. The arms' order is reshuffled in each cycle."""
        if period := self._site.switchback:
            cycle, turn = divmod((self._world.step - 1) // period, len(self.arms))
            self.arm_indices[:] = self._draws.of("switchback", cycle).shuffled(len(self.arms))[turn]

    def record_purchases(self, purchases: Purchases) -> None:
        """Update the purchase counts on which per-consumer switches depend."""
        np.add.at(self._purchase_counts, purchases.consumers, 1)

    def build_requests(
        self, page_number: int, placement: Placement, consumers: Ints, context: Ints
    ) -> Requests:
        """Return the current step's round of requests for `page_number`."""
        return Requests(
            step=self._world.step,
            page=page_number,
            placement=placement,
            consumers=consumers,
            context=context,
            k=self._site.placements[placement].slate,
            history=self.histories.get_history(),
            draws=self._get_draws(0, page_number, placement),
        )

    @count_serving_time
    def serve(
        self, requests: Requests, caller_slates: Ints | None, *, fallback: bool
    ) -> ServedSlates:
        """Return a slate for each of `requests`.

        Args:
            requests: One round.
            caller_slates: Valid slates of shape `(len(requests), requests.k)`, or None to call
                the site's strategies.
            fallback: Whether to fill the empty positions of `caller_slates`.
        """
        if requests.page == 1:
            self.label_indices = np.zeros(len(requests), np.int64)
            self.switches = []
        is_interleaved = self._is_interleaved and caller_slates is None
        if is_interleaved and requests.placement not in self.routes[0].fixed_runners:
            slates = self._serve_interleaved(requests)
        else:
            slates = self._serve_by_arm(requests, caller_slates, fallback=fallback)
        if is_interleaved and requests.page == 1:
            self.label_indices[:] = self._register_label(INTERLEAVED_LABEL)
        np.add.at(self._impression_counts, slates.items[slates.items != EMPTY], 1)
        return slates

    def preview_fallback(
        self, consumer: int, page_number: int, placement: Placement, slate: Ints
    ) -> Ints:
        """Return a copy of a caller's `slate`, with its empty positions filled as by `serve`."""
        route = self.routes[self.arm_indices[consumer]]
        draws = self._get_draws(route.index, page_number, placement)
        history = self.histories.get_history(route.index)
        slates = slate[None].copy()
        ranking = route.caller_fallback.rank_items(history, np.array([consumer]), draws)
        ranking.fill_empty_positions(slates)
        return np.asarray(slates[0])

    def _assign_arms(self) -> Ints:
        consumer_count = self._world.n_consumers
        if self._is_interleaved:
            return np.zeros(consumer_count, np.int64)
        shares = self._site.get_arm_shares()
        cumulative_shares = np.cumsum([shares.get(arm or "", 1.0) for arm in self.arms])
        boundaries = np.round(consumer_count * cumulative_shares)
        permutation = self._draws.of("arms").shuffled(consumer_count)
        return np.searchsorted(boundaries, permutation, side="right")

    def _attach_runners(self, route: Route, runners: list[StrategyRunner]) -> None:
        for runner in runners:
            if route.fixed_runners and getattr(runner.strategy, "serves_every_page", False):
                placement = next(iter(route.fixed_runners))
                key = "site.placement" if placement == "home" else f"site.{placement}.strategy"
                raise InputError(
                    f"{runner.label} has serves_every_page, but {key} gives the {placement} pages "
                    "of every rival another strategy; remove that key so that each serves its own"
                )
            runner.attach(self._choices, self.histories.get_history(route.index))

    def _serve_by_arm(
        self, requests: Requests, caller_slates: Ints | None, *, fallback: bool
    ) -> ServedSlates:
        parts: list[tuple[Ints, ServedSlates]] = []
        for route in self.routes:
            rows = (self.arm_indices[requests.consumers] == route.index).nonzero()[0]
            if caller_slates is None:
                parts += self._serve_route(route, requests, rows)
                continue
            history = self.histories.get_history(route.index)
            draws = self._get_draws(route.index, requests.page, requests.placement)
            slates = apply_fallback(
                caller_slates[rows],
                requests.consumers[rows],
                history,
                route.caller_fallback if fallback else None,
                draws,
            )
            parts.append((rows, slates))
            if requests.page == 1:
                self._record_stage(route, CALLER_LABEL, CALLER_LABEL, rows)
        return ServedSlates.from_parts(parts, len(requests), requests.k)

    def _serve_interleaved(self, requests: Requests) -> ServedSlates:
        """Merge the two arms' slates by team draft: a random arm leads each pair of positions."""
        k = requests.k
        rows = np.arange(len(requests))
        first, second = (
            ServedSlates.from_parts(list(self._serve_route(route, requests, rows)), len(rows), k)
            for route in self.routes
        )
        draws = requests.draws.of("teams")
        second_leads = draws.uniforms(requests.consumers, (k + 1) // 2) < 0.5
        teams = second_leads.repeat(2, axis=1)[:, :k] ^ (np.arange(k) % 2 == 1)
        return first.interleave(second, teams, self._world.n_items)

    def _serve_route(
        self, route: Route, requests: Requests, rows: Ints
    ) -> Iterator[tuple[Ints, ServedSlates]]:
        """Split `rows` of `requests` by stage, and yield each part with its slates."""
        history = self.histories.get_history(route.index)
        draws = self._get_draws(route.index, requests.page, requests.placement)
        runners = route.runners
        rows_by_stage = self._group_by_stage(runners, history, requests, rows)
        if requests.page == 1:
            route.current_stage = min(rows_by_stage)
            for stage, stage_rows in rows_by_stage.items():
                self._record_stage(route, stage, runners[stage].label, stage_rows)
        if requests.placement in route.fixed_runners:
            runners = route.fixed_runners[requests.placement]
            rows_by_stage = self._group_by_stage(runners, history, requests, rows)
        for stage, stage_rows in rows_by_stage.items():
            runner = runners[stage]
            if len(stage_rows):
                consumers = requests.consumers[stage_rows]
                slates = runner.serve(
                    history, requests.step, consumers, requests.k, self._impression_counts, draws
                )
                yield stage_rows, slates

    def _group_by_stage(
        self, runners: list[StrategyRunner], history: History, requests: Requests, rows: Ints
    ) -> dict[int, Ints]:
        """Group `rows` by the last stage that has started for their consumers.

        The first key is the last stage that has started for all consumers, even if it has no rows.
        """
        progress = {"step": self._world.step, "ratings": len(history), "own": 0}
        stages = [runner.stage for runner in runners]
        common_stage = max(
            index
            for index, stage in enumerate(stages)
            if progress[stage.condition] >= stage.threshold
        )
        consumer_stages = [
            index
            for index in range(common_stage + 1, len(stages))
            if stages[index].condition == "own"
        ]
        if not consumer_stages:
            return {common_stage: rows}
        purchase_counts = self._purchase_counts[requests.consumers[rows]]
        row_stages = np.full(len(rows), common_stage)
        for index in consumer_stages:
            row_stages[purchase_counts >= stages[index].threshold] = index
        groups = {index: rows[row_stages == index] for index in [common_stage, *consumer_stages]}
        return {
            index: group for index, group in groups.items() if len(group) or index == common_stage
        }

    def _record_stage(self, route: Route, stage: int | str, label: str, rows: Ints) -> None:
        """Record that `stage` serves the visits `rows`, and a switch if it has just started."""
        if CALLER_LABEL in route.logged_stages and not len(self.label_indices):
            return  # a step with no visitors does not end the caller's turn
        if stage not in route.logged_stages:
            # The caller and the site's strategies may alternate, and each change is a switch.
            if stage == CALLER_LABEL:
                route.logged_stages.clear()
            route.logged_stages.discard(CALLER_LABEL)
            route.logged_stages.add(stage)
            self.switches.append((label, route.arm))
        self.label_indices[rows] = self._register_label(label)

    def _register_label(self, label: str) -> int:
        """Return the index of `label` in `labels`, appending it if it is new."""
        if label not in self.labels:
            self.labels.append(label)
        return self.labels.index(label)

    def _get_draws(self, route_index: int, page_number: int, placement: Placement) -> Draws:
        draws = self._draws.of("site", route_index, self._world.step)
        if placement == "cart":  # its page number depends on the other visitors
            return draws.of("cart")
        return draws.of("page", page_number) if page_number > 1 else draws
