"""The sampling of a run's world from its scenario and seed, independently of any strategy."""

import copy
from functools import partial

import numpy as np

from market.config.schema import Consumers, Items, Scenario, Sellers
from market.model.fitted.market import FittedMarket
from market.model.item_groups import ItemGroups
from market.model.preferences.base import Preferences, validate_preferences
from market.model.random_streams import Draws
from market.model.setup import MarketSetup, PriorPurchases
from market.model.tables import ConsumerTable, ItemTable
from market.model.world import World
from strategies._utils.arrays import EMPTY, NO_IDS, split_batches
from strategies._utils.errors import InputError, prefix_errors
from strategies.eligibility import Eligibility
from strategies.ranking import fill_slates


def build_world(scenario: Scenario, draws: Draws) -> tuple[World, MarketSetup]:
    """Sample the consumers, items and preferences of `scenario`.

    Returns:
        The world before any dynamic has started, and the market's own dynamics and prior purchases.

    Raises:
        InputError: If the taste's preferences are invalid, or lack categories that must be public.
    """
    all_consumers = scenario.consumers.include_arrivals(scenario.steps)
    n_consumers = all_consumers.count
    n_items = scenario.n_items
    population = _build_population(scenario, all_consumers, draws.of("segments"))
    items = ItemTable(
        launched=np.zeros(n_items, np.int64),
        on_sale=np.ones(n_items, bool),
        sold=np.zeros(n_items, np.int64),
    )
    taste = scenario.taste
    taste_draws = draws.of("taste")
    if isinstance(taste, FittedMarket):
        initial_count = scenario.consumers.count
        setup = taste.initialize(population, initial_count, items, scenario.steps, taste_draws)
        if names := scenario.consumers.segments.keys() & set(taste.parameters.dataset.segments):
            raise InputError(
                f"consumers.segments.{min(names)} has the name of an imported segment; rename it"
            )
    else:
        with prefix_errors(f"taste {type(taste).__name__}"):
            # A copy, because dynamics modify preferences, and a taste may return its own arrays.
            preferences = copy.deepcopy(taste.draw(n_consumers, n_items, taste_draws))
            preferences = validate_preferences(preferences, n_consumers, n_items)
        get_prior_purchases = partial(_sample_prior_purchases, all_consumers, draws.of("prior"))
        setup = MarketSetup(preferences, {}, get_prior_purchases)
    if scenario.items.public_categories and setup.preferences.categories is None:
        raise InputError("items.public_categories is true, but this taste has no categories")
    _sample_prices(items, scenario.items, draws.of("items"))
    if scenario.sellers:
        _assign_sellers(items, scenario.sellers, setup.preferences, draws.of("sellers"))
    if scenario.items.stock is not None:
        items.stock = np.zeros(n_items)
        items.on_sale = np.zeros(n_items, bool)

    eligibility = Eligibility(n_consumers, items.on_sale, all_consumers.repeats)
    world = World(
        steps=scenario.steps,
        preferences=setup.preferences,
        consumers=population,
        items=items,
        eligibility=eligibility,
        groups=ItemGroups(setup.preferences, eligibility),
        draws=draws,
        fitted=scenario.fitted is not None,
        links=setup.links,
        basket_dispersion=setup.basket_dispersion,
    )
    if scenario.items.stock:
        world.add_stock(np.arange(n_items), scenario.items.stock)  # as a change, for the log
    return world, setup


def _build_population(scenario: Scenario, all_consumers: Consumers, draws: Draws) -> ConsumerTable:
    """Assign consumers to segments at random. Those of `per_step` segments get the last ids."""
    segments_by_name = all_consumers.split_by_segment()
    segments = segments_by_name.values()
    declared = scenario.consumers.segments
    has_arrival_rate = np.array(
        [name in declared and declared[name].per_step is not None for name in segments_by_name]
    )
    sorted_ids = np.repeat(np.arange(len(segments)), [segment.count for segment in segments])
    initial_ids = sorted_ids[~has_arrival_rate[sorted_ids]]
    arriving_ids = sorted_ids[has_arrival_rate[sorted_ids]]
    segment_ids = np.append(initial_ids[draws.shuffled(len(initial_ids))], arriving_ids)

    joined = np.array([segment.joins for segment in segments])[segment_ids]
    for segment_id in np.flatnonzero(has_arrival_rate):
        members = np.flatnonzero(segment_ids == segment_id)
        quantiles = (np.arange(len(members)) + 0.5) / len(members)
        joined[members] += (quantiles * (scenario.steps + 1 - joined[members])).astype(np.int64)
    purchase_probability = np.array([segment.purchase_probability for segment in segments])
    browse_probability = np.array([segment.browse_probability for segment in segments])
    basket = np.array([segment.basket for segment in segments])
    return ConsumerTable(
        segment=segment_ids,
        joined=joined,
        active=np.ones(len(segment_ids), bool),
        purchase_probability=purchase_probability[segment_ids],
        browse_probability=browse_probability[segment_ids],
        basket=basket[segment_ids],
    )


def _sample_prior_purchases(all_consumers: Consumers, draws: Draws, world: World) -> PriorPurchases:
    """Sample each consumer's prior purchases uniformly from the items on sale."""
    consumers = [NO_IDS]
    items = [NO_IDS]
    for segment_id, segment in enumerate(all_consumers.split_by_segment().values()):
        if purchase_count := segment.count_prior_ratings(world.n_items):
            members = np.flatnonzero(world.consumers.segment == segment_id)
            for batch in split_batches(len(members), purchase_count):
                baskets = np.full((len(members[batch]), purchase_count), EMPTY)
                fill_slates(baskets, members[batch], world.eligibility, draws.key)
                rows, columns = np.nonzero(baskets != EMPTY)
                consumers.append(members[batch][rows])
                items.append(baskets[rows, columns])
    return PriorPurchases(np.concatenate(consumers), np.concatenate(items))


def _sample_prices(items: ItemTable, config: Items, draws: Draws) -> None:
    """Sample prices if `config` sets one, and margins if `items` has prices but no margins."""
    n_items = len(items.launched)
    if config.price is not None:
        factors = draws.of("price").generator().lognormal(0, config.price_spread, n_items)
        items.price = config.price * factors
    if items.price is None:
        return
    items.reset_base_prices()
    if items.margin is None:
        offsets = 2 * draws.of("margin").uniform(np.arange(n_items)) - 1
        margin_shares = config.margin + config.margin_spread * offsets
        items.margin = items.price * margin_shares.clip(0, 1)


def _assign_sellers(
    items: ItemTable, config: Sellers, preferences: Preferences, draws: Draws
) -> None:
    """Give each seller at least one item, and similar items if `config.specialised` is true."""
    n_items = len(items.launched)
    n_sellers = config.count
    order = draws.shuffled(n_items)
    if config.specialised and preferences.categories is not None:
        order = order[np.argsort(preferences.categories[order], kind="stable")]
    seller_ids = np.empty(n_items, np.int64)
    seller_ids[order] = np.arange(n_items) * n_sellers // n_items
    if config.specialised and preferences.categories is None:
        points = preferences.item_points
        if points is not None:
            from scipy.spatial import KDTree  # deferred, because few runs need this slow import

            center_items = order[:n_sellers]
            _, seller_ids[:] = KDTree(points[center_items]).query(points)
            seller_ids[center_items] = np.arange(n_sellers)  # even if two centers coincide
    items.seller = seller_ids
    label_width = len(str(n_sellers - 1))
    items.seller_labels = [str(seller_id).zfill(label_width) for seller_id in range(n_sellers)]
