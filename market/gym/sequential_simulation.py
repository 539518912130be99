"""A run that is served one request at a time, with each visitor's response available at once.

A round of one request costs about as much as a round of hundreds. But the visits of a step are
independent, and their random draws are keyed. So each visit is first simulated alone, by the
engine's consumer process, and the engine receives the same slates afterwards in whole rounds.
"""

from typing import Any, NamedTuple

import numpy as np
import simpy
from simpy.events import ProcessGenerator

from market.gym.observations import Request
from market.model.outcome import Outcome
from market.simulation.pages import Page
from market.simulation.processes import Broadcast, Channel, run_consumer
from market.simulation.simulation import Simulation, get_state
from market.simulation.visit_items import VisitItems
from market.simulation.visits import Actions, Visits
from strategies._utils.arrays import EMPTY, NO_IDS, Bools, Ints, split_batches


class Response(NamedTuple):
    """A visitor's actions between receiving a page and requesting the next."""

    slate: Ints  # after fallback
    clicked_positions: list[int]
    purchased_items: Ints


class SequentialSimulation:
    """Serves a `Simulation` request by request.

    Call `answer_request` and `advance_request` alternately until `request` is None. A visitor's
    requests are consecutive, unless a page depends on the engine's earlier rounds. That holds with
    limited stock, a cart, or product pages under logit choice, and they then come round by round.

    Attributes:
        request: The current request, or None once the run is complete.
    """

    request: Request[int] | None
    _pending: VisitItems  # the engine's next round
    _pending_index: int  # the entry of `_pending` that is being served
    _next_context: int  # the item whose page that visitor has just requested, or -1
    _buffered_slates: dict[int, list[Ints]]  # by page number, not yet passed to the engine
    _masks: Bools  # the eligibility of a batch of `_pending`, from the entry `_mask_offset`
    _mask_offset: int

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._pages: dict[int, list[Page]] = {}  # the pages of each unfinished visit
        state = get_state(simulation)
        site = state.scenario.site
        self._is_round_by_round = bool(
            state.world.items.stock is not None
            or site.cart
            or (site.product and state.choices.has_offer_models)
        )
        self._start_processes()
        self._load_round()

    def answer_request(self, slate: Ints) -> Response:
        """Show `slate` to the current visitor.

        Args:
            slate: Distinct, eligible item ids of shape `(request.k,)`. Each -1 is replaced by the
                site's fallback.
        """
        assert self.request
        visits = self._visits
        visit = self._pending.visit.item(self._pending_index)
        pages = self._pages.setdefault(visit, [])
        page_number = 1 + len(visits.rounds if self._is_round_by_round else pages)
        self._buffered_slates.setdefault(page_number, []).append(slate)
        if EMPTY in slate.tolist():
            slate = self._preview_fallback(slate, self.request, page_number)

        is_batched = visits.choices.get_click_model(self.request.consumer) is None
        if is_batched or visits.placement == "cart":
            self._next_context = EMPTY
            del self._pages[visit]
            return Response(slate, *visits.preview_choice(visit, slate))

        pages.append(visits.preview_page(visit, page_number, slate))
        actions = self._resume_process(visit, page_number)
        if actions.requests:
            [(_, self._next_context)] = actions.requests
        else:
            self._next_context = EMPTY
            del self._pages[visit]
            del self._processes[visit]
        purchased_items = NO_IDS
        if actions.purchases:
            purchased_items = np.array([item for _, item in actions.purchases])
        return Response(slate, actions.clicks, purchased_items)

    def advance_request(self) -> list[Outcome]:
        """Move to the next request, and return the outcomes of any rounds that this completes."""
        if self._next_context != EMPTY and not self._is_round_by_round:
            self._set_request(self._next_context)
            return []
        self._pending_index += 1
        if self._pending_index < len(self._pending.visit):
            self._set_request(self._pending.items.item(self._pending_index))
            return []
        outcomes = [self.simulation.answer(slates) for slates in self._buffered_slates.values()]
        self._load_round()
        return outcomes

    def __getstate__(self) -> dict[str, Any]:
        # Generators cannot be copied, so `__setstate__` recreates them.
        transient = "_channel", "_idle_group", "_processes"
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._start_processes()

    @property
    def _visits(self) -> Visits:
        visits = get_state(self.simulation).visits
        assert visits
        return visits

    def _load_round(self) -> None:
        """Start on the engine's next round, if there is one."""
        self.request = None
        self._pending_index = 0
        self._buffered_slates = {}
        self._masks = np.empty((0, 0), bool)
        self._mask_offset = 0
        if self.simulation.requests() is not None:
            assert self._visits.pending
            self._pending = self._visits.pending
            self._set_request(self._pending.items.item(0))

    def _set_request(self, context: int) -> None:
        visitors = self._visits.visitors
        index = self._pending_index
        if index >= self._mask_offset + len(self._masks):
            world = self.simulation.world
            remaining_consumers = visitors[self._pending.visit[index:]]
            batch = split_batches(len(remaining_consumers), world.n_items)[0]
            self._masks = world.eligibility.mask(remaining_consumers[batch])
            self._mask_offset = index
        site = self.simulation.scenario.site
        k = site.placements[self._visits.placement].slate
        eligible = self._masks[index - self._mask_offset]
        if context != EMPTY and site.product:
            k = site.product.slate
            eligible = eligible.copy()
            eligible[context] = False
        self.request = Request(visitors.item(self._pending.visit[index]), context, k, eligible)

    def _preview_fallback(self, slate: Ints, request: Request[int], page_number: int) -> Ints:
        state = get_state(self.simulation)
        if self._is_round_by_round:  # the engine has set the context
            placement = self._visits.placement
            return state.router.preview_fallback(request.consumer, page_number, placement, slate)
        consumers = np.array([request.consumer])
        state.world.eligibility.set_context(consumers, np.array([request.context]))
        placement = "product" if page_number > 1 else "home"
        slate = state.router.preview_fallback(request.consumer, page_number, placement, slate)
        state.close_requests()
        return slate

    def _start_processes(self) -> None:
        """Create a process for each unfinished visit, and replay its pages."""
        env = simpy.Environment()
        has_product_pages = self.simulation.scenario.site.product is not None
        self._channel = Channel(env, has_product_pages=has_product_pages)
        self._idle_group = Broadcast(env)
        self._processes: dict[int, ProcessGenerator] = {}
        for visit, pages in self._pages.items():
            for page_number in range(1, len(pages) + 1):
                self._resume_process(visit, page_number)

    def _resume_process(self, visit: int, page_number: int) -> Actions:
        """Send one page to a visit's process, and return its actions.

        The generator is resumed directly, because a SimPy event would resume every waiting visit.
        """
        page = self._pages[visit][page_number - 1]
        if page_number == 1:
            has_click_model = True
            arrival = visit, self._visits.basket_sizes.item(visit), has_click_model
            self._processes[visit] = run_consumer(arrival, self._idle_group, self._channel)
            next(self._processes[visit])
        self._processes[visit].send({visit: page})
        return self._channel.pop_actions()
