"""The histories that strategies see, fed from a running simulation or replayed from its log."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import attrs
import numpy as np
import polars as pl

from market.config.schema import Scenario
from market.config.serialization import list_choice_tables
from market.log.reader import Log
from market.log.schema import ChangeType
from market.model import features
from market.model.choice.basic import FirstChoice
from market.model.outcome import Outcome, Purchases
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies.eligibility import Eligibility
from strategies.history import Feedback, History, HistoryBuilder


class Histories:
    """The live histories: one for the site, and one for each arm if `site.history` is "separate".

    Args:
        scenario: The scenario being run.
        world: The source of item attributes, features, labels and eligibility.
        consumer_arms: The arm index of each consumer.
        n_arms: The number of arms.
        draws: The run's random stream, for the noise on features.
    """

    def __init__(
        self, scenario: Scenario, world: World, consumer_arms: Ints, n_arms: int, draws: Draws
    ) -> None:
        self._scenario = scenario
        self._world = world
        self._consumer_arms = consumer_arms
        self._step = 1  # the first step whose outcome has not been appended
        arms: list[int | None] = [None]
        if n_arms > 1 and scenario.site.history == "separate":
            arms += range(n_arms)
        feature_draws = draws.of("features")
        item_features = features.build_item_features(
            world, scenario.items.feature_noise, scenario.items.public_categories, feature_draws
        )
        consumer_features = features.build_consumer_features(
            world, scenario.consumers.feature_noise, feature_draws
        )
        segments = scenario.nonempty_segments.values()
        category_labels = world.items.category_labels if scenario.items.public_categories else None
        self._builders = {
            arm: HistoryBuilder(
                world.n_consumers,
                "ratings" if world.preferences.rated else "purchases",
                world.eligibility,
                item_features=item_features,
                consumer_features=consumer_features,
                item_labels=world.items.labels,
                consumer_labels=world.consumers.labels,
                category_labels=category_labels,
                last_step=scenario.steps,
                is_assigned=all(isinstance(segment.choice, FirstChoice) for segment in segments),
            )
            for arm in arms
        }
        self.update_attributes()

    def get_history(self, arm: int | None = None) -> History:
        """Return the history that the strategies of `arm` see, or by default the whole site's."""
        return self._builders.get(arm, self._builders[None]).get_history(self._step)

    def append_prior_purchases(self, purchases: Purchases, steps: Ints | int) -> None:
        """Append the purchases made before step 1 to every history."""
        for builder in self._builders.values():
            builder.append_purchases(purchases.consumers, purchases.items, purchases.ratings, steps)

    def append_outcome(self, outcome: Outcome) -> None:
        """Append a completed step's purchases and impressions, and advance to the next step."""
        for arm, builder in self._builders.items():
            purchases = outcome.purchases
            if arm is not None and outcome.step >= self._scenario.site.separate_from:
                purchases = purchases.take(self._consumer_arms[purchases.consumers] == arm)
            builder.append_purchases(
                purchases.consumers, purchases.items, purchases.ratings, outcome.step
            )
            builder.append_impressions_lazily(partial(self._extract_impressions, outcome, arm))
        self._step = outcome.step + 1

    def update_attributes(self) -> None:
        """Copy the world's current prices, stock and launches to every history."""
        items = self._world.items
        has_public_categories = self._scenario.items.public_categories
        for builder in self._builders.values():
            builder.set_attributes(
                self._world.step,
                price=items.price,
                margin=items.margin,
                category=self._world.preferences.categories if has_public_categories else None,
                seller=items.seller,
                stock=items.stock,
                launched=items.launched,
            )

    def set_log_source(self, get_log: Callable[[], Log]) -> None:
        """Set the log from which a history loads its impressions on the first read."""
        for arm, builder in self._builders.items():
            arm_filter = self._create_arm_filter(arm)
            builder.set_impression_loader(partial(arm_filter.load_impressions, get_log))

    def _extract_impressions(self, outcome: Outcome, arm: int | None) -> dict[str, Any]:
        impressions = outcome.impressions
        purchases = outcome.purchases
        n_items = self._world.n_items
        columns = {
            "consumers": impressions.consumers,
            "items": impressions.items,
            "ranks": impressions.ranks,
            "steps": np.full(len(impressions), outcome.step),
            "context": impressions.context,
            "clicked": impressions.clicked,
            "bought": np.isin(
                impressions.visit * n_items + impressions.items,
                purchases.visit * n_items + purchases.items,
            ),
            "propensity": impressions.propensity,
        }
        return self._create_arm_filter(arm).filter_columns(columns)

    def _create_arm_filter(self, arm: int | None) -> "_ArmFilter":
        return _ArmFilter(arm, self._consumer_arms, self._scenario.site.separate_from)


@attrs.frozen(eq=False)
class _ArmFilter:
    """Selects the impressions that an arm sees.

    A history's loader holds this and not `Histories`, because a reference cycle would keep a
    finished run's arrays in memory until a garbage collection.
    """

    arm: int | None
    consumer_arms: Ints
    separate_from: int

    def filter_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        if self.arm is None:
            return columns
        is_shared = columns["steps"] < self.separate_from
        is_visible = is_shared | (self.consumer_arms[columns["consumers"]] == self.arm)
        return {name: column[is_visible] for name, column in columns.items()}

    def load_impressions(self, get_log: Callable[[], Log]) -> dict[str, Any]:
        return self.filter_columns(_read_impression_columns(get_log()))


class HistoryReplay:
    """The site's history at the start of each step, rebuilt from `log`."""

    def __init__(self, log: Log) -> None:
        items = log.items
        scenario = log.manifest.scenario  # empty for an imported log
        initial_stock = scenario["items"].get("stock") if scenario else None
        has_public_categories = not scenario or scenario["items"]["public_categories"]
        repeats = not scenario or scenario["consumers"]["repeats"]

        self._step = 0  # the first step that has not been replayed
        self._purchases = _read_purchases(log)
        self._changes = log.changes.drop_nulls("item")
        self._stock_movements = None if initial_stock is None else _read_stock_movements(log)

        self._launched = items["launched"].to_numpy()
        self._is_retired = np.zeros(len(items), bool)
        self._is_sold_out = np.full(len(items), initial_stock == 0)
        self._stock = np.zeros(len(items))
        self._base_price = items["price"].to_numpy()
        self._price = self._base_price.copy() if items["price"].count() else None
        self._base_margin = items["margin"].to_numpy() if items["margin"].count() else None
        self._category, category_labels = (
            _encode_categories(log) if has_public_categories else (None, None)
        )
        self._seller = _encode_sorted_labels(items["seller"])

        self._eligibility = Eligibility(len(log.consumers), self._launched <= 0, repeats)
        consumer_labels = log.consumers["label"]
        self._builder = HistoryBuilder(
            len(log.consumers),
            cast(Feedback, log.manifest.feedback),
            self._eligibility,
            item_features=_read_features(log, "item"),
            consumer_features=_read_features(log, "consumer"),
            item_labels=items["label"].to_list() if items["label"].count() else None,
            consumer_labels=consumer_labels.to_list() if consumer_labels.count() else None,
            category_labels=category_labels,
            # This loads all steps, but a history exposes only those before its `step`.
            impression_loader=partial(_read_impression_columns, log),
            last_step=scenario.get("steps"),
            is_assigned={choice["kind"] for choice in list_choice_tables(scenario)} == {"first"},
        )

    def advance_to(self, step: int) -> History:
        """Return the history at the start of `step`, which must not decrease between calls."""
        purchases = self._slice_new_rows(self._purchases, step)
        consumers, items, steps = (
            purchases[name].cast(pl.Int64).to_numpy()
            for name in ("consumer", "item", "history_step")
        )
        self._eligibility.record_purchases(consumers, items)
        self._builder.append_purchases(consumers, items, purchases["rating"].to_numpy(), steps)

        self._apply_changes(self._slice_new_rows(self._changes, step))
        if self._stock_movements is not None:
            movements = self._slice_new_rows(self._stock_movements, step)
            np.add.at(self._stock, movements["item"].to_numpy(), movements["units"].to_numpy())
            self._stock[self._is_sold_out] = 0  # fractional quantities leave a rounding error
        self._step = step

        self._eligibility.set_on_sale(
            (self._launched <= step) & ~self._is_retired & ~self._is_sold_out
        )
        self._builder.set_attributes(
            step,
            price=self._price,
            margin=self._compute_margin(),
            category=self._category,
            seller=self._seller,
            stock=None if self._stock_movements is None else self._stock,
            launched=self._launched,
        )
        return self._builder.get_history(step)

    def _slice_new_rows(self, table: pl.DataFrame, step: int) -> pl.DataFrame:
        """Return the rows before `step` that have not been replayed."""
        start, stop = table["step"].search_sorted(np.array([self._step, step]), "left")
        return table[start:stop]

    def _apply_changes(self, changes: pl.DataFrame) -> None:
        for flags, set_by, cleared_by in (
            (self._is_retired, ChangeType.RETIRED, ChangeType.RESTOCKED),
            (self._is_sold_out, ChangeType.SOLD_OUT, ChangeType.STOCK),
        ):
            last_changes = _select_last_changes(changes, set_by, cleared_by)
            flags[last_changes["item"]] = last_changes["change"] == set_by
        if self._price is not None:
            last_prices = _select_last_changes(changes, ChangeType.PRICE)
            self._price[last_prices["item"]] = last_prices["value"]

    def _compute_margin(self) -> Floats | None:
        """Return the current margins, each of which changes by as much as its price."""
        if self._base_margin is None or self._price is None:
            return self._base_margin
        return np.asarray(self._base_margin + np.nan_to_num(self._price - self._base_price))


def _read_impression_columns(log: Log) -> dict[str, Any]:
    """Read the columns of `Impressions` for every step of `log`."""
    keys = ["step", "consumer", "item"]
    purchases = log.scan("purchases").select(*keys, bought=True)
    impressions = log.scan("impressions").join(purchases, keys, "left", maintain_order="left")
    columns = impressions.select(
        pl.col("context").fill_null(EMPTY),
        pl.col("clicked", "bought").fill_null(False),
        pl.col("propensity").fill_null(np.nan),
        consumers="consumer",
        items="item",
        ranks="rank",
        steps="step",
    )
    return {column.name: column.to_numpy() for column in columns.collect()}


def _read_purchases(log: Log) -> pl.DataFrame:
    """Read the purchases. An imported log of impressions has none, so its clicks are used."""
    rows = log.scan("purchases")
    if log.manifest.kind == "import" and log.manifest.slate:
        rows = log.scan("impressions").filter("clicked").with_columns(rating=None, prior_step=None)
    columns = pl.col("step", "consumer", "item"), pl.col("rating").fill_null(1.0)
    return rows.select(*columns, history_step=pl.coalesce("prior_step", "step")).collect()


def _read_features(log: Log, entity: str) -> Floats | None:
    """Read the features of every "item" or "consumer", or return None if the log has none."""
    values = log.scan("features").drop_nulls(entity).select("values").collect().to_series()
    return values.explode().to_numpy().reshape(len(values), -1) if len(values) else None


def _read_stock_movements(log: Log) -> pl.DataFrame:
    """Read sales and deliveries as signed `units`, by `step`. Step 0 delivers the initial stock."""
    sales = log.scan("purchases").filter(pl.col("step") > 0)  # prior purchases use no stock
    deliveries = log.scan("changes").filter(change=ChangeType.STOCK).drop_nulls(["item", "value"])
    movements = [
        sales.select("step", "item", units=-pl.col("quantity")),
        deliveries.select("step", "item", units="value"),
    ]
    return pl.concat(movements).sort("step", maintain_order=True).collect()


def _select_last_changes(changes: pl.DataFrame, *change_types: ChangeType) -> pl.DataFrame:
    """Return each item's last change among `change_types`."""
    return changes.filter(pl.col("change").is_in(change_types)).unique("item", keep="last")


def _encode_categories(log: Log) -> tuple[Ints | None, list[str | None] | None]:
    """Return each item's category index, as the log's run numbered it, and each index's name."""
    labels = log.items["category"]
    if not labels.count():
        return None, None
    if not log.manifest.scenario:
        return _encode_sorted_labels(labels), labels.drop_nulls().unique().sort().to_list()
    if log.manifest.scenario["taste"]["kind"] != "fitted":
        return labels.cast(pl.Int64).to_numpy(), None  # a synthetic category's label is its index
    # A fitted market numbers them by first appearance, and the items without one form a category.
    indices = {label: index for index, label in enumerate(labels.unique(maintain_order=True))}
    return np.array([indices[label] for label in labels]), list(indices)


def _encode_sorted_labels(labels: pl.Series) -> Ints | None:
    """Number the labels in sorted order, with -1 for null, or return None if all are null."""
    if not labels.count():
        return None
    return (labels.rank("dense").cast(pl.Int64) - 1).fill_null(-1).to_numpy()
