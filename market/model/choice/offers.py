"""The response to a slate whose items are offers: clicks, purchases, and displaced picks.

`market.fitting.response` estimates the parameters of `OfferResponse` from logged exposures.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # loads `scipy.special` lazily, on first use

from market.model.links import ItemLinks, find_similar_items, get_strongest_links
from market.model.pairs import add_sparse_entries
from market.model.random_streams import Draws
from market.model.world import World
from strategies._kernels import jit_cached
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints

MAX_LOG_ODDS = 50.0
UNRELATED, COMPLEMENT, SUBSTITUTE = range(3)  # an offer's relation to the item of a product page


class OfferResponse(NamedTuple):
    """The probabilities that a shopper clicks an offer, and then buys it.

    The attributes are those of `LogitChoice`, which documents them.
    """

    influence: float
    attention: float
    selectivity: float
    position_bias: float
    conversion: float | None
    conversion_selectivity: float
    discovery: float

    def compute_probabilities(
        self,
        world: World,
        consumers: Ints,
        items: Ints,
        interest: Floats,
        ranks: Ints | int,
        item_factor: Floats | float = 1.0,
        outside_attraction: Floats | float = 0.0,
    ) -> tuple[Floats, Floats]:
        """Return the probability of a click on each offer, and that a buyer then wants it.

        Args:
            world: The market.
            consumers: Consumer ids. All arrays broadcast to the shape of `interest`.
            items: Item ids.
            interest: The result of `Preferences.interest`.
            ranks: Each offer's rank, from 1.
            item_factor: The factor on the odds of a click for the item's price and season.
            outside_attraction: The odds of buying nothing, relative to those of a typical pick.
        """
        purchase_marks = np.zeros(interest.shape)
        if world.eligibility.repeats:
            add_sparse_entries(purchase_marks, consumers, items, world.purchased_items.rows)
        is_repeat = purchase_marks > 0
        interest = np.where(is_repeat, interest + world.preferences.repeat_interest, interest)

        attraction = item_factor * np.exp(np.minimum(self.selectivity * interest, MAX_LOG_ODDS))
        competition = self.attention + outside_attraction
        odds = self.influence * world.consumers.basket[consumers] * attraction / competition
        examination = np.power(ranks, -self.position_bias, dtype=float)

        conversion = np.minimum(1, 2 * np.where(is_repeat, 1 - self.discovery, self.discovery))
        conversion *= compute_affordability(get_purchase_values(world, world.items.usual_price))[
            items
        ]
        if self.conversion is not None:
            log_odds = scipy.special.logit(self.conversion) + self.conversion_selectivity * interest
            conversion *= scipy.special.expit(log_odds)
        return examination * odds / (1 + odds), conversion


class Offers(NamedTuple):
    """The offers on a batch of slates. Arrays have shape `(n_shoppers, k)` unless stated.

    Attributes:
        consumers: The shoppers' ids, `(n_shoppers,)`.
        slates: The offered items, padded with -1.
        click_probability: The probability of a click.
        conversion_probability: The probability of wanting a clicked offer.
        displacement: The expected share of an offer's cost that the picks lose.
        relations: Each offer's relation to the shopper's first pick.
        limits: The most offers that each shopper accepts, `(n_shoppers,)`.
    """

    consumers: Ints
    slates: Ints
    click_probability: Floats
    conversion_probability: Floats
    displacement: Floats
    relations: Ints
    limits: Ints


def add_context(
    links: ItemLinks, context: Ints, items: Ints, interest: Floats
) -> tuple[Floats, Floats]:
    """Raise `interest` in the `items` that complement the `context` of their row.

    Returns:
        The new interest, and the share of each item's attraction that is due to the context.
    """
    added = get_strongest_links(links.attraction, context, items)
    total = np.exp(interest.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)) + added
    return np.log(total), added / total


def classify_relations(world: World, viewed_items: Ints, items: Ints) -> Ints:
    """Return the relation of `items` to `viewed_items`, which has shape `(len(items), 1)`."""
    is_similar = find_similar_items(
        world.preferences, world.items.usual_price, viewed_items, items, fitted=world.fitted
    )
    relations = np.where(is_similar, SUBSTITUTE, UNRELATED)
    if world.links:
        relations[get_strongest_links(world.links.attraction, viewed_items, items) > 0] = COMPLEMENT
        is_substitute = get_strongest_links(world.links.substitutes, viewed_items, items) > 0
        relations[is_substitute] = SUBSTITUTE
    return relations


def get_purchase_values(world: World, unit_values: Floats | None) -> Floats:
    """Multiply each item's `unit_values` by its mean quantity. None gives 1 for every item."""
    if unit_values is None:
        return np.ones(world.n_items)
    units = world.preferences.item_units
    return np.asarray(np.nan_to_num(unit_values) * (1 if units is None else units))


def compute_affordability(costs: Floats) -> Floats:
    """Return the factors on conversion that cap an offer's revenue at the upper quartile of cost.

    Without them, a slate of rarely bought, expensive items would have the highest revenue.
    """
    limit = np.quantile(costs[costs > 0], 0.75) if costs.any() else 1.0
    return np.asarray(limit / np.maximum(costs, limit))


def apply_offers(
    world: World, offers: Offers, planned: Ints, draws: Draws
) -> tuple[Ints, Ints, Bools]:
    """Sample which offers are accepted, and which picks they displace.

    Args:
        world: The market.
        offers: The offers.
        planned: The picks that can be displaced, padded with -1, shape `(n_shoppers, width)`.
        draws: The random stream of the choice.

    Returns:
        `planned` with -1 for a displaced pick, the slates with -1 for an offer that is not
        accepted, and whether each position was clicked.
    """
    consumers = offers.consumers
    slates = offers.slates
    pair_ids = (consumers[:, None] * world.n_items + slates).ravel()
    # Each offer has one sample for its click, its acceptance and its displacement of a pick. All
    # pages of a visit share them, so repeating an offer gives it no second chance.
    uniform_samples = draws.of("offer").uniforms(pair_ids, 3).reshape(*slates.shape, 3)
    click_samples = uniform_samples[:, :, 0]
    is_converted = click_samples < offers.click_probability * offers.conversion_probability
    accepted = np.where(is_converted, slates, EMPTY)
    picks = planned.copy()
    _displace_picks(
        picks,
        _compute_costs(world, consumers, planned),
        accepted,
        _compute_costs(world, consumers, accepted),
        offers.limits.copy(),
        offers.displacement,
        offers.relations,
        uniform_samples,
    )
    return picks, accepted, (click_samples < offers.click_probability) & (slates != EMPTY)


@jit_cached
def accept_offer(cost: Any, displaced_cost: Any, displacement: Any, uniform_sample: Any) -> Any:
    """Return whether an offer is accepted. Each argument is a scalar or an array.

    An offer must add `1 - displacement` of its cost on average, or a slate could gain by swapping
    cheap picks for expensive ones. If `displaced_cost` is too low for that, fewer are accepted.

    Args:
        cost: The cost of the offer.
        displaced_cost: The cost of the purchases that it can displace.
        displacement: The expected share of `cost` that other purchases lose.
        uniform_sample: A random number between 0 and 1.
    """
    return (displacement * cost <= displaced_cost) | (
        uniform_sample * (cost - displaced_cost) < (1 - displacement) * cost
    )


@jit_cached
def _displace_picks(
    picks: Ints,
    pick_costs: Floats,
    offers: Ints,
    offer_costs: Floats,
    limits: Ints,
    displacements: Floats,
    relations: Ints,
    uniform_samples: Floats,
) -> None:
    """Match each offer to a pick. Set rejected offers and lost picks to -1.

    A substitute of the first pick is matched to it, and a complement never is. Otherwise the match
    is the pick nearest in cost.
    """
    for row, position in np.ndindex(offers.shape):
        if limits[row] <= 0:
            offers[row, position] = EMPTY
        if offers[row, position] == EMPTY:
            continue
        cost = offer_costs[row, position]
        displacement = displacements[row, position]
        relation = relations[row, position]
        match = EMPTY
        min_difference = np.inf
        is_planned = False
        for column, item in enumerate(picks[row]):
            is_planned |= item == offers[row, position]
            difference = abs(pick_costs[row, column] - cost)
            if column == 0 and relation != UNRELATED:
                difference = np.inf if relation == COMPLEMENT else -1.0
            if item != EMPTY and difference < min_difference:
                match = column
                min_difference = difference
        displaced_cost = 0.0 if match == EMPTY else pick_costs[row, match]
        acceptance_sample = uniform_samples[row, position, 1]
        displacement_sample = uniform_samples[row, position, 2]
        if is_planned or not accept_offer(cost, displaced_cost, displacement, acceptance_sample):
            offers[row, position] = EMPTY
            continue
        limits[row] -= 1
        if match == 0 and relation == SUBSTITUTE:  # it meets the same need even if it is cheaper
            cost = np.maximum(cost, displaced_cost)
        if match != EMPTY and displacement_sample * displaced_cost < displacement * cost:
            picks[row, match] = EMPTY


def _compute_costs(world: World, consumers: Ints, items: Ints) -> Floats:
    """Return the cost of each entry of `items`, which has a row for each consumer. -1 costs 0."""
    costs = np.zeros(items.shape)
    is_filled = items != EMPTY
    costs[is_filled] = world.cost(consumers[np.nonzero(is_filled)[0]], items[is_filled])
    return costs
