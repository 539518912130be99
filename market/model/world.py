"""The state of a market during a run, and the logged operations that change it."""

from enum import Flag, auto
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from market.log.schema import ChangeType
from market.model.item_groups import ItemGroups
from market.model.links import ItemLinks
from market.model.outcome import Purchases
from market.model.preferences.base import Preferences, validate_pair_values
from market.model.random_streams import Draws
from market.model.tables import ConsumerTable, ItemTable, make_writable, write_column
from strategies._kernels.sparse_rows import AppendableSparseRows
from strategies._utils.arrays import Bools, Floats, Ints
from strategies.eligibility import Eligibility

NEVER = 2**31 - 1  # the step of an arrival, a launch or a visit that does not happen
MAX_APPEAL = 50
STOCK_TOLERANCE = 1e-6  # fewer units count as 0


class Effect(Flag):
    """The derived state that a change invalidates, and that the engine must recompute."""

    NONE = 0
    VISITS = auto()  # the consumers' next visits
    TASTES = auto()  # the consumers' best and relevant items
    ON_SALE = auto()
    LAUNCHES = auto()
    PRICES = auto()


@attrs.frozen(eq=False)
class Change:
    """A change to the world, with one entry in each array for each row of the table `changes`.

    Attributes:
        name: The name in the log. The engine ignores it and reads `effect`.
        consumers: The affected consumers, if any.
        items: The affected items, if any.
        values: The logged values, if any.
        effect: The state that the change invalidates.
    """

    name: str
    consumers: Ints | None
    items: Ints | None
    values: Floats | None
    effect: Effect


@attrs.define(eq=False, kw_only=True)
class World:
    """The true state of a market. During a run, change it only through its methods, which log.

    A method that changes `items` or `consumers` takes their ids or a boolean mask. Its other
    argument is a scalar, or has an entry for each selected id.

    Attributes:
        steps: The length of the run.
        preferences: The consumers' true preferences.
        consumers: The consumer columns.
        items: The item columns.
        eligibility: The items that may be offered to each consumer.
        groups: The groups of items that every consumer values equally.
        fitted: Whether the market was fitted to a dataset.
        links: The complements and substitutes that a fit found, if any.
        basket_dispersion: The argument of `compute_basket_sizes`.
        step: The current step.
        traffic: The factor on every consumer's visit probability.
        pending_changes: The changes that the engine has not yet processed and logged.
        unreplaced_share: For each retired item, the share of its demand that no launch has
            replaced, shape `(n_items,)`.
        purchased_items: Each consumer's purchases so far, if items can be bought again.
        counterfactual_stock: The units that would remain if no slate had been shown, or None if
            stock is unlimited or the run has not started.
    """

    steps: int
    preferences: Preferences
    consumers: ConsumerTable
    items: ItemTable
    eligibility: Eligibility
    groups: ItemGroups
    _draws: Draws
    fitted: bool = False
    links: ItemLinks | None = None
    basket_dispersion: float = 1.0
    step: int = 0
    traffic: float = 1.0
    pending_changes: list[Change] = attrs.field(factory=list)
    unreplaced_share: Floats = attrs.field(init=False)
    purchased_items: AppendableSparseRows = attrs.field(init=False)
    counterfactual_stock: Floats | None = None

    def __attrs_post_init__(self) -> None:
        self.unreplaced_share = np.zeros(self.n_items)
        self.purchased_items = AppendableSparseRows(
            self.n_consumers if self.eligibility.repeats else 0
        )

    @property
    def n_consumers(self) -> int:
        """The number of consumers, including those who have not joined yet."""
        return len(self.consumers.joined)

    @property
    def n_items(self) -> int:
        """The number of items, including those that have not launched yet."""
        return len(self.items.launched)

    @property
    def n_sellers(self) -> int:
        """The number of sellers."""
        return len(self.items.seller_labels)

    @property
    def listed(self) -> Bools:
        """Whether each item is launched and not retired, regardless of its stock."""
        return (self.items.launched <= self.step) & ~self.items.retired

    def by_seller(self, items: ArrayLike, values: ArrayLike = 1.0) -> Floats:
        """Sum `values` by the seller of each of `items`, into shape `(n_sellers,)`."""
        if self.items.seller is None:
            raise ValueError("by_seller: this market has no sellers; set sellers.count")
        ids = np.flatnonzero(items) if np.asarray(items).dtype == bool else np.asarray(items, int)
        weights = np.full(len(ids), values, float)
        sums = np.bincount(self.items.seller[ids] + 1, weights, self.n_sellers + 1)
        return sums[1:].astype(float)  # bin 0 holds the items without a seller

    def earnings(self, purchases: Purchases) -> Floats:
        """Sum the margin of `purchases` by seller. Without prices, each unit earns 1."""
        items = purchases.items
        price = self.items.price
        margin = self.items.margin
        unit_margin = np.ones(len(purchases))
        if purchases.price is not None and price is not None and margin is not None:
            unit_margin = np.nan_to_num(margin[items] + (purchases.price - price[items]))
        return self.by_seller(items, unit_margin * purchases.quantity)

    def quantity(self, consumers: Ints, items: Ints) -> Floats:
        """Return the units that each consumer would buy of the paired item in this step."""
        if type(self.preferences).quantity is Preferences.quantity:  # the default needs no noise
            return np.ones(len(items))
        noise = self._draws.of("quantity", self.step).uniform(consumers * self.n_items + items)
        quantity = self.preferences.quantity(consumers, items, noise)
        return validate_pair_values("quantity", quantity, items)

    def cost(self, consumers: Ints, items: Ints) -> Floats:
        """Return the price times `quantity` for each pair. Without prices, each pair costs 1."""
        if self.items.price is None:
            return np.ones(len(items))
        return np.nan_to_num(self.items.price[items]) * self.quantity(consumers, items)

    def record_purchases(self, purchases: Purchases, *, may_repeat: bool) -> None:
        """Add `purchases` to what is owned and sold. The engine calls this.

        With `may_repeat`, a consumer may have one item several times, as in a real history.
        """
        owned = purchases
        if may_repeat and not self.eligibility.repeats:
            # Sums over the eligible items subtract each owned item, so it must be listed once.
            pairs = purchases.consumers * self.n_items + purchases.items
            owned = purchases.take(np.sort(np.unique(pairs, return_index=True)[1]))
        self.eligibility.record_purchases(owned.consumers, owned.items)
        if self.eligibility.repeats:
            self.purchased_items.insert(owned.consumers, owned.items, np.ones(len(owned)))
        with make_writable(self.items.sold) as sold:
            np.add.at(sold, purchases.items, 1)

    def hold_back(self, items: ArrayLike) -> None:
        """Keep `items` off sale until they are passed to `launch`. Call it in `Dynamic.start`."""
        if not self.items.launched.flags.writeable:
            raise ValueError("hold_back: the run has started; call it in start, or use retire")
        self.items.launched[_normalize_ids(items, self.n_items)] = NEVER

    def launch(self, items: ArrayLike) -> None:
        """Put `items` on sale from the next step. Those already launched are unaffected."""
        requested = np.unique(_normalize_ids(items, self.n_items))
        is_pending = self.items.launched[requested] > self.step + 1
        items = requested[is_pending & (self.step < self.steps)]
        write_column(self.items.launched, items, self.step + 1)
        self._record_change(ChangeType.LAUNCHED, Effect.LAUNCHES, items=items)

    def retire(self, items: ArrayLike) -> None:
        """Take `items` off sale from the next step. An unlaunched item stays off at its launch."""
        items = _set_flags(self.items.retired, items, value=True)
        self.unreplaced_share[items] = self.items.launched[items] <= self.step
        self._update_on_sale(items)
        self._record_change(ChangeType.RETIRED, Effect.ON_SALE, items=items)

    def restock(self, items: ArrayLike) -> None:
        """Put retired `items` back on sale, though not before they launch."""
        items = _set_flags(self.items.retired, items, value=False)
        self.unreplaced_share[items] = 0
        self._update_on_sale(items)
        self._record_change(ChangeType.RESTOCKED, Effect.ON_SALE, items=items)

    def remove_sellers(self, sellers: ArrayLike) -> None:
        """Log that `sellers` have left, and retire their items."""
        if self.items.seller is None:
            raise ValueError("remove_sellers: this market has no sellers; set sellers.count")
        sellers = _normalize_ids(sellers, self.n_sellers)
        self._record_change(ChangeType.SELLER_LEFT, Effect.NONE, values=sellers)
        self.retire(np.isin(self.items.seller, sellers))

    def offset_retirements(self, launch_count: int) -> None:
        """Let each launch replace the demand for one retired item. The engine calls this.

        It has no effect in a fitted market, where a bestseller outsells hundreds of new items.
        """
        if not self.fitted and (unreplaced_count := self.unreplaced_share.sum()):
            self.unreplaced_share *= max(0, 1 - launch_count / unreplaced_count)

    def set_price(self, items: ArrayLike, price: ArrayLike) -> None:
        """Set the unit price of `items` from the next step. The margin changes by the same amount.

        Raises:
            ValueError: If a price is negative or not finite, an item is repeated or has an unknown
                price, or the market has no prices.
        """
        items = _normalize_ids(items, self.n_items)
        current_price = self.items.price
        if current_price is None:
            raise ValueError("set_price: this market has no prices; set items.price")
        price = np.full(len(items), price, float)
        is_valid = np.isfinite(price) & (price >= 0)
        _validate_values("set_price: price must be finite and >= 0", price, is_valid, "item", items)
        unpriced = items[np.isnan(current_price[items])]
        if len(unpriced):
            raise ValueError(
                f"set_price: the price of item {unpriced[0]} is unknown, "
                "so it cannot be set during a run"
            )
        unique_items, counts = np.unique(items, return_counts=True)
        if len(unique_items) < len(items):
            repeated = unique_items[counts.argmax()]
            raise ValueError(f"set_price: items must be distinct, got item {repeated} repeatedly")

        is_changed = price != current_price[items]
        items = items[is_changed]
        price = price[is_changed]
        margin = self.items.margin
        if margin is not None:
            write_column(margin, items, margin[items] + price - current_price[items])
        write_column(current_price, items, price)
        self._record_change(ChangeType.PRICE, Effect.PRICES, items=items, values=price)

    def add_stock(self, items: ArrayLike, units: ArrayLike) -> None:
        """Add `units` to the stock of `items`. A sold-out item is on sale from the next step."""
        items = _normalize_ids(items, self.n_items)
        if self.items.stock is None:
            raise ValueError("add_stock: stock is unlimited in this market; set items.stock")
        units = np.full(len(items), units, float)
        is_valid = np.isfinite(units) & (units >= 0)
        _validate_values("add_stock: units must be finite and >= 0", units, is_valid, "item", items)
        is_delivered = units > STOCK_TOLERANCE
        items = items[is_delivered]
        units = units[is_delivered]
        sold_out = items[self.items.stock[items] == 0]
        with make_writable(self.items.stock) as stock:
            np.add.at(stock, items, units)
        if self.counterfactual_stock is not None:
            np.add.at(self.counterfactual_stock, items, units)
        self._update_on_sale(sold_out)
        effect = Effect.ON_SALE if len(sold_out) else Effect.NONE
        self._record_change(ChangeType.STOCK, effect, items=items, values=units)

    def remove_sold_stock(self, purchases: Purchases) -> None:
        """Subtract `purchases` from the stock, and take sold-out items off sale immediately.

        The engine calls this after each round.
        """
        assert self.items.stock is not None
        with make_writable(self.items.stock) as stock:
            np.subtract.at(stock, purchases.items, purchases.quantity)
            sold_out = np.unique(purchases.items[stock[purchases.items] < STOCK_TOLERANCE])
            stock[sold_out] = 0
        self._update_on_sale(sold_out)
        self._record_change(ChangeType.SOLD_OUT, Effect.ON_SALE, items=sold_out)

    def set_appeal(self, items: ArrayLike, appeal: ArrayLike) -> None:
        """Set the term that logit and click choice add to every consumer's value of `items`."""
        items = _normalize_ids(items, self.n_items)
        appeal = np.full(len(items), appeal, float)
        requirement = f"set_appeal: appeal must be from -{MAX_APPEAL} to {MAX_APPEAL}"
        _validate_values(requirement, appeal, np.abs(appeal) <= MAX_APPEAL, "item", items)
        write_column(self.items.appeal, items, appeal)
        self._record_change(ChangeType.APPEAL, Effect.NONE, items=items, values=appeal)

    def leave(self, consumers: ArrayLike) -> None:
        """Stop the visits of `consumers`."""
        consumers = _set_flags(self.consumers.active, consumers, value=False)
        self._record_change(ChangeType.LEFT, Effect.VISITS, consumers)

    def come_back(self, consumers: ArrayLike) -> None:
        """Resume the visits of `consumers` who left."""
        consumers = _set_flags(self.consumers.active, consumers, value=True)
        self._record_change(ChangeType.CAME_BACK, Effect.VISITS, consumers)

    def set_traffic(self, factor: float) -> None:
        """Set the factor on every consumer's visit probability, from the next step."""
        if not 0 <= factor < np.inf:
            raise ValueError(f"set_traffic: factor must be finite and >= 0, got {factor}")
        if factor != self.traffic:
            self.traffic = float(factor)
            self._record_change(ChangeType.TRAFFIC, Effect.VISITS, values=factor)

    def set_purchase_probability(self, consumers: ArrayLike, probability: ArrayLike) -> None:
        """Set the probability that each of `consumers` visits to buy in a step."""
        consumers = _normalize_ids(consumers, self.n_consumers)
        probability = np.full(len(consumers), probability, float)
        requirement = "set_purchase_probability: probability must be from 0 to 1"
        is_valid = (probability >= 0) & (probability <= 1)
        _validate_values(requirement, probability, is_valid, "consumer", consumers)
        write_column(self.consumers.purchase_probability, consumers, probability)
        self._record_change(
            ChangeType.PURCHASE_PROBABILITY, Effect.VISITS, consumers, values=probability
        )

    def set_interest(self, consumers: ArrayLike, interest: ArrayLike) -> None:
        """Scale the purchase and browse probabilities to `interest` times their baseline values."""
        table = self.consumers
        consumers = _normalize_ids(consumers, self.n_consumers)
        interest = np.full(len(consumers), interest, float)
        requirement = "set_interest: interest must be above 0 and at most 1"
        is_valid = (interest > 0) & (interest <= 1)
        _validate_values(requirement, interest, is_valid, "consumer", consumers)
        is_changed = interest != table.interest[consumers]
        consumers = consumers[is_changed]
        interest = interest[is_changed]
        factor = interest / table.interest[consumers]
        for probability in table.purchase_probability, table.browse_probability:
            write_column(probability, consumers, np.minimum(1, factor * probability[consumers]))
        write_column(table.interest, consumers, interest)
        self._record_change(ChangeType.INTEREST, Effect.VISITS, consumers, values=interest)

    def replace_preferences(self, preferences: Preferences) -> None:
        """Replace the consumers' preferences. Call it in `Dynamic.start`."""
        self.groups = ItemGroups(preferences, self.eligibility)
        self.preferences = preferences

    def tastes_moved(self, consumers: ArrayLike) -> None:
        """Report that the preferences of `consumers` have changed."""
        consumers = _normalize_ids(consumers, self.n_consumers)
        self._record_change(ChangeType.TASTE, Effect.TASTES, consumers)

    def note(
        self,
        change: str,
        *,
        consumers: ArrayLike | None = None,
        items: ArrayLike | None = None,
        values: ArrayLike | None = None,
    ) -> None:
        """Write rows to the log's table `changes`, without changing the world.

        Args:
            change: The rows' name, which must not be a `ChangeType`. Metrics and a replay of the
                log would take such a row for a real change.
            consumers: The consumer of each row.
            items: The item of each row.
            values: The value of all rows, or of each.
        """
        if change in list(ChangeType):
            raise ValueError(f"note: {change!r} is the name of a built-in change; choose another")
        consumer_ids = None if consumers is None else _normalize_ids(consumers, self.n_consumers)
        item_ids = None if items is None else _normalize_ids(items, self.n_items)
        self._record_change(change, Effect.NONE, consumer_ids, item_ids, values)

    def _update_on_sale(self, items: Ints) -> None:
        if len(items):
            write_column(self.items.on_sale, items, (self.listed & self.items.in_stock)[items])
            self.eligibility.set_on_sale(self.items.on_sale)

    def _record_change(
        self,
        name: str,
        effect: Effect,
        consumers: Ints | None = None,
        items: Ints | None = None,
        values: Any = None,
    ) -> None:
        """Append a change to `pending_changes`, unless it has no rows."""
        if consumers is not None and items is not None and len(consumers) != len(items):
            raise ValueError(
                "consumers and items must have equal lengths, "
                f"got {len(consumers)} and {len(items)}"
            )
        ids = items if consumers is None else consumers
        row_count = np.size(values) if ids is None else len(ids)
        if row_count:
            column = None if values is None else np.full(row_count, values, float)
            self.pending_changes.append(Change(str(name), consumers, items, column, effect))


def _set_flags(flags: Bools, ids: ArrayLike, *, value: bool) -> Ints:
    """Set `flags[ids]` to `value`, and return the ids whose flag changed."""
    requested = np.unique(_normalize_ids(ids, len(flags)))
    changed: Ints = requested[flags[requested] != value]
    write_column(flags, changed, value)
    return changed


def _normalize_ids(ids_or_mask: Any, count: int) -> Ints:
    """Convert ids below `count`, or a mask of length `count`, to an array of ids."""
    ids = np.atleast_1d(ids_or_mask)
    if ids.dtype == bool:
        if len(ids) != count:
            raise ValueError(f"a mask needs {count} entries, one for each id, got {len(ids)}")
        return np.flatnonzero(ids)
    if len(ids):
        requirement = f"ids must be integers from 0 to {count - 1}"
        if ids.dtype.kind not in "iu":
            raise ValueError(f"{requirement}, got dtype {ids.dtype}")
        if len(ids) == count > 2 and ids.max() <= 1:
            raise ValueError(
                f"{count} integers that are all 0 or 1 could be ids or a mask; "
                "convert a mask with .astype(bool)"
            )
        if ids.min() < 0 or ids.max() >= count:
            raise ValueError(f"{requirement}, got {ids[(ids < 0) | (ids >= count)][0]}")
    return ids.astype(np.int64)


def _validate_values(
    requirement: str, values: Floats, is_valid: Bools, entity: str, ids: Ints
) -> None:
    """Raise a `ValueError` that names the first invalid value, and its item or consumer."""
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"{requirement}, got {values[index]} for {entity} {ids[index]}")
