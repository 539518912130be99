"""The SimPy processes of a run: arrivals, consumers and the site.

One unit of simulated time is one step. Within a step:

1. `generate_arrivals`, the source, gives each of the step's visitors a consumer process.
2. `run_consumer` waits for pages, and clicks, buys or leaves.
3. `run_site` serves pages in rounds, one page to every waiting visitor, until none is waiting.

The purchases then join the history from which the next step's slates are made (`State.end_step`),
which closes the feedback loop. The processes hold no state that `Visits` cannot reproduce, because
a generator cannot be copied or pickled.
"""

import math
from collections import deque
from collections.abc import Generator
from itertools import islice
from typing import Any

import simpy
from simpy.events import ProcessGenerator

from market.simulation.pages import EMPTY_PAGE, Link, Page
from market.simulation.serving import ServedSlates
from market.simulation.visits import Actions, Arrival, Visits
from strategies._utils.errors import wrap_errors

MAX_PAGES = 100  # a visitor clicks no more after this many product pages, so every visit ends
GROUP_SIZE = 256  # consumer processes that wait on one event of the pool


class Broadcast:
    """A repeating event that all waiting processes share, which is far cheaper than one each."""

    def __init__(self, env: simpy.Environment) -> None:
        self.event = env.event()

    def send(self, value: object) -> simpy.Event:
        """Resume the processes that wait on `event` with `value`, and replace `event`.

        Returns:
            The triggered event. SimPy resumes processes in the order in which they began to wait,
            so a sender that yields it continues after all the receivers have acted.
        """
        event = self.event
        self.event = event.env.event()
        return event.succeed(value)


class Channel:
    """The communication between the site process and the consumer processes.

    Attributes:
        has_product_pages: Whether opening an item requests another page from the site.
        pages: Sends each round's pages to the consumers, as a dict by visit index.
        actions: What the consumers have done since the site last called `pop_actions`.
    """

    def __init__(self, env: simpy.Environment, *, has_product_pages: bool) -> None:
        self.has_product_pages = has_product_pages
        self.pages = Broadcast(env)
        self.actions = Actions()

    def pop_actions(self) -> Actions:
        """Return the consumers' actions, and start an empty record."""
        actions = self.actions
        self.actions = Actions()
        return actions


def generate_arrivals(
    env: simpy.Environment, visits: Visits, pool: "ConsumerPool", channel: Channel
) -> ProcessGenerator:
    """Run the arrival process: wait until the step begins, then admit each of its visitors."""
    yield env.timeout(visits.step - env.now)
    arrivals = visits.iter_arrivals()
    for group in pool.resize(len(visits.visitors)):
        batch = islice(arrivals, GROUP_SIZE)
        yield group.send(batch)  # each idle process takes one arrival
        for arrival in batch:
            env.process(run_consumer(arrival, group, channel))


def run_consumer(arrival: Arrival | None, group: Broadcast, channel: Channel) -> ProcessGenerator:
    """Run the consumer process: make a visit, then wait in `group` for the next step's arrival.

    A visitor without a click model, as in the papers, chooses a basket at once on the home page.
    `Visits` takes it from there to any product pages, and takes every visitor to the cart. The
    process exits when a step has no arrival left for it.
    """
    while arrival:
        visit, basket_size, has_click_model = arrival
        if has_click_model:
            home_page = (yield channel.pages.event)[visit]
            yield from BrowsingSession(visit, basket_size, channel).run(home_page)
        else:
            # The site evaluates these choices in one batch, as soon as it has served the slates.
            channel.actions.choices.append(visit)
        arrival = next((yield group.event), None)


def run_site(
    visits: Visits, arrivals: simpy.Process, slates: Broadcast, channel: Channel
) -> ProcessGenerator:
    """Run the site process: serve pages in rounds until the step's last visitor has left."""
    # SimPy rebuilds a process's exception from its `args`, which not every exception type allows.
    with wrap_errors(f"step {visits.step}"):
        yield arrivals

        # A fork made during a step has new processes. Replaying the pages restores their state.
        for page_round in visits.rounds:
            yield channel.pages.send(visits.build_pages(page_round))
            channel.pop_actions()

        while visits.pending:
            page_round = visits.begin_round((yield slates.event))
            yield channel.pages.send(visits.build_pages(page_round))
            visits.end_round(page_round, channel.pop_actions())


class BrowsingSession:
    """The visit of a consumer who has a click model, and so buys on product pages.

    With a `basket_size` of 0, the consumer clicks but does not buy.
    """

    def __init__(self, visit: int, basket_size: int, channel: Channel) -> None:
        self._visit = visit
        self._basket_size = basket_size
        self._channel = channel
        self._opened_items: set[int] = set()
        self._purchase_count = 0
        self._slate_spending = 0.0

    def run(self, home_page: Page) -> ProcessGenerator:
        """Follow the home page's links, then make the searches that those did not displace."""
        yield from self._follow_links(home_page)
        for search in home_page.searches:
            if search.item in self._opened_items or self._slate_spending > search.spending_limit:
                continue
            self._opened_items.add(search.item)
            page = yield from self._open_page(search.item)
            if search.converts:
                self._buy_item(search.item)
            yield from self._follow_links(page)

    def _follow_links(self, page: Page) -> ProcessGenerator:
        """Open the clicked links breadth first."""
        queue = deque(self._click_links(page))
        while queue:
            link = queue.popleft()
            page = yield from self._open_page(link.item)
            if link.converts and self._purchase_count < self._basket_size:
                self._buy_item(link.item)
                self._slate_spending += link.cost
            queue += self._click_links(page)

    def _click_links(self, page: Page) -> list[Link]:
        is_basket_full = 0 < self._basket_size <= self._purchase_count
        if not page.links or is_basket_full or len(self._opened_items) >= MAX_PAGES:
            return []
        links = [link for link in page.links if link.item not in self._opened_items]
        for link in links:
            self._channel.actions.clicks.append(link.impression)
            self._opened_items.add(link.item)
        return links

    def _open_page(self, item: int) -> Generator[simpy.Event, Any, Page]:
        if not self._channel.has_product_pages:
            return EMPTY_PAGE
        self._channel.actions.requests.append((self._visit, item))
        pages: dict[int, Page] = yield self._channel.pages.event
        return pages[self._visit]

    def _buy_item(self, item: int) -> None:
        self._channel.actions.purchases.append((self._visit, item))
        self._purchase_count += 1


class ConsumerPool:
    """The consumer processes that are idle between steps.

    Processes are pooled, because creating one costs several times as much as a one-page visit.
    They wait in groups of `GROUP_SIZE`, because each start and exit is an event, and SimPy's event
    heap is much slower when it holds 100,000 events than when it holds a few hundred.
    """

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._groups: list[Broadcast] = []

    def resize(self, process_count: int) -> list[Broadcast]:
        """Keep enough groups for `process_count` processes.

        Returns:
            The kept groups, then the dropped ones. The caller must send each an iterator of
            arrivals, so that the surplus processes exit.
        """
        group_count = math.ceil(process_count / GROUP_SIZE)
        new_groups = [Broadcast(self._env) for _ in range(group_count - len(self._groups))]
        groups = self._groups + new_groups
        self._groups = groups[:group_count]
        return groups

    def stop(self) -> None:
        """Make every idle process exit. A waiting process and its event form a reference cycle."""
        for group in self.resize(0):
            group.send(iter(()))
            self._env.run()


class ProcessScheduler:
    """A run's SimPy environment, which pauses whenever the site process needs slates."""

    def __init__(self, *, has_product_pages: bool) -> None:
        self._env = simpy.Environment()
        self._pool = ConsumerPool(self._env)
        self._channel = Channel(self._env, has_product_pages=has_product_pages)
        self._slates = Broadcast(self._env)

    def start_step(self, visits: Visits) -> None:
        """Start the step's arrival and site processes, and run until the site needs slates."""
        env = self._env
        arrivals = env.process(generate_arrivals(env, visits, self._pool, self._channel))
        env.process(run_site(visits, arrivals, self._slates, self._channel))
        env.run()

    def send_slates(self, slates: ServedSlates) -> None:
        """Give the site one round's slates, and run until it needs more or has finished."""
        self._slates.send(slates)
        self._env.run()

    def stop(self) -> None:
        """End the pooled processes, so that their memory is freed without a garbage collection."""
        self._pool.stop()
