"""The sales that a run's visits would have made without slates, from a separate inventory.

A slate that only sells a unit sooner causes nothing. The market without slates therefore keeps the
units that it has not sold, and can sell them after the real stock has run out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from market.model.tables import make_writable
from market.model.world import STOCK_TOLERANCE, World
from market.simulation.inventory import StockAllocator
from market.simulation.visits import Visits
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints


class VisitSales(NamedTuple):
    """The sales of each of a step's visits, with -1 and NaN where they are unknown."""

    purchase_counts: Ints
    revenue: Floats


def commit_counterfactual_sales(visits: Visits) -> VisitSales | None:
    """Total a completed step's sales without slates, and remove them from that stock.

    Returns:
        The sales, or None if no choice has reported a counterfactual.
    """
    world = visits.choices.world
    counterfactual = visits.counterfactual
    is_known = counterfactual.lost_sales != EMPTY
    if visits.stock_allocator:
        visit, items, quantity = _sell_stock(visits, visits.stock_allocator, is_known)
    if not counterfactual.is_reported:
        return None
    if not visits.stock_allocator:
        visit, items = counterfactual.planned
        quantity = world.quantity(visits.visitors[visit], items)
    return _sum_by_visit(world, visit, items, quantity, is_known)


def sum_home_sales(visits: Visits) -> VisitSales | None:
    """Total `visits.home_purchases`. Return None if there are none, or if stock limits them."""
    if visits.home_purchases is None or visits.stock_allocator:
        return None
    world = visits.choices.world
    visit, items = visits.home_purchases
    quantity = world.quantity(visits.visitors[visit], items)
    is_known = visits.choices.has_offer_model(visits.visitors)
    return _sum_by_visit(world, visit, items, quantity, is_known)


def _sum_by_visit(
    world: World, visit: Ints, items: Ints, quantity: Floats, is_known: Bools
) -> VisitSales:
    revenue = np.full(len(is_known), np.nan)
    if world.items.price is not None:
        amounts = np.nan_to_num(world.items.price[items]) * quantity
        revenue[is_known] = np.bincount(visit, amounts, len(is_known))[is_known]
    purchase_counts = np.bincount(visit, minlength=len(is_known))
    return VisitSales(np.where(is_known, purchase_counts, EMPTY), revenue)


def _sell_stock(
    visits: Visits, allocator: StockAllocator, is_known: Bools
) -> tuple[Ints, Ints, Floats]:
    """Return the visit, the item and the quantity of each sale, and remove it from the stock."""
    world = visits.choices.world
    stock = world.counterfactual_stock
    assert stock is not None
    planned = visits.counterfactual.planned
    on_sale = world.listed & (stock > 0)
    if is_known.any() and not np.array_equal(on_sale, allocator.initial_on_sale):
        with _replace_on_sale(world, on_sale):
            planned = visits.replan_purchases(np.flatnonzero(is_known))
    visit, items, quantity = allocator.allocate_counterfactual_stock(*planned, is_known, stock)
    np.subtract.at(stock, items, quantity)
    stock[stock < STOCK_TOLERANCE] = 0
    return visit, items, quantity


@contextmanager
def _replace_on_sale(world: World, on_sale: Bools) -> Iterator[None]:
    """Make the choice models see `on_sale` inside the block. Nothing is logged."""

    def set_on_sale(mask: Bools) -> None:
        with make_writable(world.items.on_sale) as column:
            column[:] = mask
        world.eligibility.set_on_sale(mask)
        world.groups.refresh()

    actual_on_sale = world.items.on_sale.copy()
    set_on_sale(on_sale)
    try:
        yield
    finally:
        set_on_sale(actual_on_sale)
