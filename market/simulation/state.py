"""All mutable state of a run, in one object that can be copied and pickled."""

import copy
from itertools import chain
from types import CellType, FunctionType, ModuleType
from typing import Any, Self

import attrs
import numpy as np

from market.config.memory import MemoryEstimate
from market.model.outcome import Outcome, Purchases
from market.model.random_streams import Draws
from market.model.setup import PriorPurchases
from market.model.world import Effect
from market.simulation import recording
from market.simulation.candidate_statistics import CandidateStatisticsCache
from market.simulation.choices import ChoiceDispatcher
from market.simulation.counterfactual_sales import commit_counterfactual_sales
from market.simulation.dynamics import DynamicsRunner
from market.simulation.routing import Requests, Router
from market.simulation.run_config import RunConfig
from market.simulation.visit_schedule import VisitSchedule
from market.simulation.visits import Visits
from market.simulation.world_builder import build_world
from strategies._utils.arrays import NO_IDS, Ints, make_read_only
from strategies._utils.errors import InputError
from strategies.session import OpenSessions

PUBLIC_EFFECTS = Effect.PRICES | Effect.ON_SALE  # these change the item attributes of a history


class State:
    """The state of a run. The SimPy processes can be reconstructed from it.

    Attributes:
        visits: The visits of the step in progress, or None between steps.
        outcome: The events of the last completed step, or None before step 1 has ended.
    """

    def __init__(self, config: RunConfig, seed: int, memory: MemoryEstimate) -> None:
        scenario = config.scenario
        draws = Draws(str(seed))
        all_consumers = scenario.consumers.include_arrivals(scenario.steps)
        world, setup = build_world(scenario, draws)
        self.scenario = scenario
        self.seed = seed
        self.memory = memory
        self.world = world
        dynamics = copy.deepcopy(scenario.dynamics) | setup.dynamics
        self.dynamics = DynamicsRunner(world, dynamics, draws)
        self.choices = ChoiceDispatcher(world, all_consumers, scenario.objective, draws)
        later_placements = list(scenario.site.placements)[1:]
        if later_placements and not (
            self.choices.has_click_models or self.choices.has_offer_models
        ):
            raise InputError(
                f"site.{later_placements[0]} needs visitors who can decline a slate: "
                'consumers.choice must have the kind "logit" with forced = false, '
                'or in a market that is not fitted the kind "clicks"'
            )
        self.router = Router(config, self.choices, draws)
        self.visits: Visits | None = None
        self.outcome: Outcome | None = None
        self._segment_names = list(all_consumers.split_by_segment())
        self._visit_schedule = VisitSchedule(world, draws)
        self._statistics_cache = CandidateStatisticsCache(world)
        if world.items.stock is not None:  # only now, because a dynamic's `start` may change it
            world.counterfactual_stock = world.items.stock.copy()

        prior = setup.get_prior_purchases(world)
        self._prior_purchases: Purchases | None = self._convert_prior_purchases(prior)
        self._commit_purchases(self._prior_purchases, may_repeat=world.fitted)
        self._prior_steps = prior.steps
        prior_steps = 0 if prior.steps is None else prior.steps
        self.router.histories.append_prior_purchases(self._prior_purchases, prior_steps)

    def pop_initial_records(self) -> recording.Records:
        """Return the log rows of step 0, and release the prior purchases. Call it only once."""
        prior_purchases = self._prior_purchases
        prior_steps = self._prior_steps
        assert prior_purchases is not None
        self._prior_purchases = self._prior_steps = None
        return recording.iter_initial_records(
            self.world,
            self._segment_names,
            self.router,
            prior_purchases,
            prior_steps,
            self.dynamics,
        )

    def begin_step(self) -> Visits:
        """Advance the world to the next step, and return that step's visits."""
        changes = self.dynamics.begin_step()
        has_public_changes = any(change.effect & PUBLIC_EFFECTS for change in changes)
        if has_public_changes or self.world.items.stock is not None:
            self.router.histories.update_attributes()
        if self.dynamics.reports_tastes:
            self._statistics_cache.invalidate_changed_tastes(changes)
        else:
            self._statistics_cache.invalidate_all()
        self.router.begin_step()
        visitors = self._visit_schedule.get_visitors()
        # Computed now, because items may sell out during the step.
        self._candidate_statistics = self._statistics_cache.get_statistics(visitors)
        buying = self._visit_schedule.sample_buying(visitors)
        self.visits = Visits(self.choices, self.scenario.site, visitors, buying)
        return self.visits

    def open_requests(self, visits: Visits) -> Requests:
        """Return the pending requests, and set their context items until `close_requests`."""
        assert visits.pending
        page_number = len(visits.rounds) + 1
        consumers = visits.visitors[visits.pending.visit]
        context = visits.pending.items
        if page_number > 1:
            sessions = OpenSessions(visits.placement, visits.get_session_events)
            self.world.eligibility.set_context(consumers, context, sessions)
        return self.router.build_requests(
            page_number, visits.placement, make_read_only(consumers), make_read_only(context)
        )

    def close_requests(self) -> None:
        """Clear the context items that `open_requests` set."""
        if self.scenario.site.product or self.scenario.site.cart:
            self.world.eligibility.set_context(NO_IDS, NO_IDS)

    def end_step(self, visits: Visits) -> recording.Records:
        """Commit the step's purchases, run the dynamics, and return the step's log rows."""
        outcome = visits.build_outcome(visits.rounds)
        sales_without_slate = commit_counterfactual_sales(visits)
        # A list, because the rows read prices that the dynamics may change.
        visit_records = list(
            recording.iter_visit_records(
                visits, outcome, self.router, self._candidate_statistics, sales_without_slate
            )
        )
        # Committed only now, so that no event depends on the order of the visits within a step.
        self._commit_purchases(outcome.purchases)
        self.router.histories.append_outcome(outcome)
        self._statistics_cache.record_purchases(outcome.purchases)

        self.dynamics.end_step(outcome)
        self.visits = None
        self.outcome = outcome
        return chain(visit_records, self.commit_changes(outcome.visitors))

    def commit_changes(self, visitors: Ints = NO_IDS) -> recording.Records:
        """Reschedule `visitors` and those whom pending changes affect, and return the log rows."""
        changes = self.dynamics.collect_changes()
        self._visit_schedule.reschedule_visits(visitors, changes)
        return recording.iter_change_records(self.world.step, changes, self.dynamics.change_names)

    def copy(self) -> Self:
        """Return an equal state that shares no mutable object with this one."""
        memo: dict[int, Any] = {id(self.scenario): self.scenario}
        for dynamic in self.dynamics.by_name.values():
            if isinstance(dynamic, FunctionType):
                _copy_function(dynamic, memo)
        return copy.deepcopy(self, memo)

    def _convert_prior_purchases(self, prior: PriorPurchases) -> Purchases:
        """Simulate the columns that `prior` lacks."""
        consumers = prior.consumers
        items = prior.items
        # Nothing reads a prior purchase's relevance, which needs a catalog scan per consumer.
        all_false = np.zeros(len(items), bool)
        purchases = self.choices.build_purchases(
            visit=consumers,
            consumers=consumers,
            items=items,
            utility=self.world.preferences.utility(consumers, items),
            relevant=all_false,
            from_slate=all_false,
            pages=np.broadcast_to(0, len(items)),
        )
        base_price = self.world.items.usual_price
        if base_price is not None:
            purchases = attrs.evolve(purchases, price=base_price[items])
        columns = {"ratings": prior.ratings, "quantity": prior.quantity, "price": prior.price}
        observed: dict[str, Any] = {
            name: column for name, column in columns.items() if column is not None
        }
        return attrs.evolve(purchases, **observed)

    def _commit_purchases(self, purchases: Purchases, *, may_repeat: bool = False) -> None:
        self.world.record_purchases(purchases, may_repeat=may_repeat)
        self.router.record_purchases(purchases)


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> None:
    """Add to the `deepcopy` memo a copy of `function` with its own closure, defaults and dict.

    `deepcopy` treats functions as immutable, but a dynamic may keep state in its closure. A
    cloudpickle round trip is no substitute: it would also copy the globals of `__main__`, and would
    not preserve the identity of objects that the closure shares with the rest of the state.
    """
    cells = function.__closure__ or ()
    uncopied_cells = [cell for cell in cells if id(cell) not in memo]  # closures may share cells
    memo |= {id(cell): CellType() for cell in uncopied_cells}
    closure = tuple(memo[id(cell)] for cell in cells)
    function_copy = FunctionType(function.__code__, function.__globals__, closure=closure)
    memo[id(function)] = function_copy
    for name in "__defaults__", "__kwdefaults__", "__dict__":
        setattr(function_copy, name, copy.deepcopy(getattr(function, name), memo))
    for cell in uncopied_cells:
        value = cell.cell_contents
        if not isinstance(value, ModuleType):  # `deepcopy` rejects modules
            value = copy.deepcopy(value, memo)
        memo[id(cell)].cell_contents = value
