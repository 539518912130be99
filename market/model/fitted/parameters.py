"""The parameters that a fit estimates. `storage` saves these fields in this order.

A synthetic consumer or item copies the parameters of a real one, which is called its template.
"""

from typing import Any, Generic, Literal, Self, TypeVar

import attrs
import numpy as np
import scipy  # which loads a submodule when it is first used

from market.model.fitted.affinity import (
    Affinity,
    FactorAffinity,
    ItemWeights,
    NeighborAffinity,
    is_in_range,
)
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.follow_ups import FollowUps
from market.model.fitted.interest import InterestModel
from market.model.links import ItemLinks
from strategies._utils.arrays import Floats, Ints

MONTHS = 12

ModelName = Literal["factors", "neighbors"]
AffinityT_co = TypeVar("AffinityT_co", bound=Affinity, covariant=True)


@attrs.frozen(eq=False, kw_only=True)
class Activity:
    """The visit rates and basket sizes of existing consumers, and of a pool of newcomers.

    Attributes:
        purchase_probability: The probability of a visit in a step, `(n_consumers,)`.
        dropout: The probability of leaving permanently after each step, `(n_consumers,)`.
        basket: The mean basket size, `(n_consumers,)`.
        template_ids: The template of each newcomer in the pool, `(pool_size,)`.
        return_probability: `purchase_probability` after the first visit, `(pool_size,)`.
        return_dropout: `dropout` for the pool, `(pool_size,)`.
        first_basket: The mean basket size of the first visit, `(pool_size,)`.
        return_basket: The mean basket size of later visits, `(pool_size,)`.
        arrival_rate: The mean number of newcomers in a step.
        basket_dispersion: The argument of `compute_basket_sizes`.
    """

    purchase_probability: Floats
    dropout: Floats
    basket: Floats
    template_ids: Ints
    return_probability: Floats
    return_dropout: Floats
    first_basket: Floats
    return_basket: Floats
    arrival_rate: float
    basket_dispersion: float = 1.0

    @property
    def mean_basket(self) -> float:
        """The mean basket size over the visits of existing consumers."""
        return float(np.average(self.basket, weights=self.purchase_probability))


@attrs.frozen(eq=False, kw_only=True)
class Forecast:
    """A multiplicative time series with a damped trend, and weekly and yearly seasonality.

    Attributes:
        level: The value at step 0, without seasonality.
        growth: The increase of the logarithm in a step, at step 0.
        damping: The limit of the cumulative growth, in steps at the initial rate.
        weekly_factors: Factors that repeat from step 1.
        yearly_factors: Factors for equal parts of the year, from 1 January.
        adjustments: A factor for each step from step 1. The last applies to all later steps.
    """

    level: float = 1.0
    growth: float = 0.0
    damping: float = 1.0
    weekly_factors: Floats = attrs.field(factory=lambda: np.ones(1))
    yearly_factors: Floats = attrs.field(factory=lambda: np.ones(1))
    adjustments: Floats = attrs.field(factory=lambda: np.ones(1))

    def predict(self, dataset: InteractionDataset, n_steps: int) -> Floats:
        """Return the values of the `n_steps` steps that follow `dataset`."""
        steps = np.arange(1, n_steps + 1)
        trend = np.exp(self.growth * compute_damped_steps(steps, self.damping))
        trend *= self.adjustments.take(steps - 1, mode="clip")
        return np.asarray(self.level * trend * self.get_seasonality(dataset, steps))

    def get_seasonality(self, dataset: InteractionDataset, run_steps: Ints) -> Floats:
        """Return the product of the weekly and yearly factors. Steps may be in the history."""
        weekly = self.weekly_factors[(run_steps - 1) % len(self.weekly_factors)]
        yearly = self.yearly_factors[dataset.get_year_bins(run_steps, len(self.yearly_factors))]
        return np.asarray(weekly * yearly)


@attrs.frozen(eq=False, kw_only=True)
class Calendar:
    """The parameters that vary with the date.

    Attributes:
        arrivals: The number of first visits.
        traffic: A factor on every consumer's probability of a return visit.
        basket: A factor on every consumer's basket size.
        item_seasonality: A factor on each item's share of sales, `(n_items, MONTHS)`.
    """

    arrivals: Forecast
    traffic: Forecast
    basket: Forecast
    item_seasonality: Floats | None


@attrs.frozen(eq=False, kw_only=True)
class QuantityModel:
    """The units in a purchase: `min_units` plus a log-normal number of extra units.

    Attributes:
        min_units: 1 if quantities are integers, and 0 if they are continuous.
        extra_units: The mean extra units for an average consumer, `(n_items,)`.
        consumer_scale: A factor on `extra_units`, `(n_consumers,)`.
        log_std: The standard deviation of the logarithm of the extra units.
    """

    min_units: float
    extra_units: Floats
    consumer_scale: Floats
    log_std: float

    @classmethod
    def from_single_units(cls, n_consumers: int, n_items: int) -> Self:
        """Return the model in which every purchase has one unit."""
        return cls(
            min_units=1.0,
            extra_units=np.zeros(n_items),
            consumer_scale=np.ones(n_consumers),
            log_std=0.0,
        )

    @property
    def item_units(self) -> Floats:
        """The mean quantity of each item for an average consumer, `(n_items,)`."""
        return self.min_units + self.extra_units

    def predict(self, consumers: Ints, items: Ints) -> Floats:
        """Return the mean quantity of each pair."""
        return np.asarray(self.min_units + self.extra_units[items] * self.consumer_scale[consumers])

    def sample(self, consumers: Ints, items: Ints, uniform_samples: Floats) -> Floats:
        """Sample the quantity of each pair, by inverse transform of `uniform_samples`."""
        noise = np.exp(self.log_std * scipy.special.ndtri(uniform_samples) - self.log_std**2 / 2)
        extra_units = self.extra_units[items] * self.consumer_scale[consumers] * noise
        if not self.min_units:
            return np.asarray(extra_units)
        # Stochastic rounding preserves the mean. The low-order bits serve as a second sample.
        return np.asarray(self.min_units + np.floor(extra_units + uniform_samples * 2**20 % 1))

    def compute_relative_log_price(self, price: Floats | None) -> Floats:
        """Return the log of each item's mean purchase value over the median, `(n_items,)`."""
        if price is None or not (price > 0).any():
            return np.zeros(len(self.extra_units))
        value = price * self.item_units
        return np.asarray(np.log((value / np.median(value[value > 0])).clip(1 / 20, 20)))


@attrs.frozen(eq=False)
class BasketLinks:
    """The fields of `ItemLinks` in a form that can be saved, each of shape `(n_items, n_items)`."""

    complements: ItemWeights
    substitutes: ItemWeights
    attraction: ItemWeights

    def build_item_links(self, n_items: int) -> ItemLinks:
        """Return the links of a run with `n_items`. The items that it adds have none."""
        fields = attrs.astuple(self, recurse=False)
        return ItemLinks(*(weights.to_rows(n_items) for weights in fields))

    def is_valid(self, n_items: int) -> bool:
        """Return whether every matrix has the shape `(n_items, n_items)`."""
        fields = attrs.astuple(self, recurse=False)
        return all(weights.is_valid(n_items, n_items) for weights in fields)


@attrs.frozen(eq=False, kw_only=True)
class TasteModel(Generic[AffinityT_co]):
    """An affinity, with the terms that calibrate it to the real sales and ratings.

    The repeat effects are part of appeal and not of utility. Otherwise a strategy could raise the
    utility of any item by selling it once.

    Attributes:
        affinity: The source of utility.
        appeal: The logit intercept of each item, `(n_items,)`.
        launch_appeal: The intercept of a new item, for each of the `launch_template_ids`.
        prior_repeat_effect: Added to the appeal of an item that the consumer bought in the history,
            to which loyalty also applies.
        new_repeat_effect: Added to the appeal of an item that they first bought during the run.
        price_preference: The coefficient of the relative log price in appeal, `(n_consumers,)`.
        rating_thresholds: The utilities that separate the rating levels, `(n_levels - 1,)`.
        links: The complements and substitutes. None for ratings, for a market of format 1 or 2, and
            if the history shows none.
    """

    affinity: AffinityT_co
    appeal: Floats
    launch_appeal: Floats
    prior_repeat_effect: float
    new_repeat_effect: float
    price_preference: Floats
    rating_thresholds: Floats
    links: BasketLinks | None = None


@attrs.frozen(eq=False, kw_only=True)
class FittedParameters:
    """All data of a fitted market.

    Attributes:
        dataset: The history that was fitted.
        activity: Visit rates and basket sizes.
        calendar: None for a market of format 1. A constant calendar is not equivalent: a newcomer
            whose arrival time falls exactly between two steps could join in the other one.
        quantity_model: The units in a purchase.
        launch_template_ids: The templates from which new items are sampled.
        factors: The taste model `factors`.
        neighbors: The taste model `neighbors`.
        interest: The interest in offers. None if it follows the predicted ratings.
        selection: The correction of predicted ratings, as in `UtilityModel`. None for orders, and
            for a market of format 1 or 2.
        rating_levels: The possible ratings in increasing order, or empty for orders.
        check: `FitCheck.to_dict()`, and the key `lift` if the fit was calibrated to one.
        follow_ups: The effects of a basket on the next, or None if the history shows none.
    """

    dataset: InteractionDataset
    activity: Activity
    calendar: Calendar | None
    quantity_model: QuantityModel
    launch_template_ids: Ints
    factors: TasteModel[FactorAffinity]
    neighbors: TasteModel[NeighborAffinity]
    interest: InterestModel | None
    selection: InterestModel | None
    rating_levels: Floats
    check: dict[str, Any]
    follow_ups: FollowUps | None = None

    def get_model(self, name: ModelName) -> TasteModel[Affinity]:
        """Return the taste model `name`."""
        return self.factors if name == "factors" else self.neighbors

    def is_valid(self) -> bool:
        """Return whether all shapes agree and all ids are in range, which kernels do not check."""
        dataset = self.dataset
        activity = self.activity
        models = self.factors, self.neighbors
        n_consumers = dataset.n_consumers
        n_items = dataset.n_items
        pool_size = len(activity.template_ids)
        expected_lengths: list[tuple[int, list[Any]]] = [
            (len(dataset), [dataset.consumers, dataset.items, dataset.steps]),
            (len(dataset), [dataset.ratings, dataset.quantities, dataset.paid]),
            (n_items, [dataset.price, dataset.margin, self.quantity_model.extra_units]),
            (n_items, [model.appeal for model in models]),
            (n_consumers, [activity.purchase_probability, activity.dropout, activity.basket]),
            (n_consumers, [self.quantity_model.consumer_scale]),
            (n_consumers, [model.price_preference for model in models]),
            (pool_size, [activity.template_ids, activity.first_basket, activity.return_basket]),
            (pool_size, [activity.return_probability, activity.return_dropout]),
            (len(self.launch_template_ids), [model.launch_appeal for model in models]),
            (max(0, len(self.rating_levels) - 1), [model.rating_thresholds for model in models]),
        ]
        item_seasonality = self.calendar.item_seasonality if self.calendar else None
        return (
            all(
                array is None or array.shape == (length,)
                for length, arrays in expected_lengths
                for array in arrays
            )
            and min(len(dataset), pool_size, len(self.launch_template_ids)) > 0
            and 0 < activity.basket_dispersion <= 1
            and len(dataset.categories) == len(dataset.titles) == n_items
            and len(dataset.sellers) in (0, n_items)
            and len(dataset.segments) in (0, n_consumers)
            and (dataset.ratings is None) == (len(self.rating_levels) == 0)
            and (item_seasonality is None or item_seasonality.shape == (n_items, MONTHS))
            and is_in_range(dataset.consumers, n_consumers)
            and is_in_range(activity.template_ids, n_consumers)
            and is_in_range(dataset.items, n_items)
            and is_in_range(self.launch_template_ids, n_items)
            and all(model.affinity.is_valid(n_consumers, n_items) for model in models)
            and all(model.links.is_valid(n_items) for model in models if model.links)
            and (self.follow_ups is None or self.follow_ups.is_valid(n_items))
            and (self.interest is not None or dataset.ratings is not None)
            and all(
                model is None or model.is_valid(n_consumers, n_items)
                for model in (self.interest, self.selection)
            )
        )


def compute_damped_steps(steps: Ints, damping: float) -> Floats:
    """Return the cumulative growth of a damped trend at `steps`, in units of its initial rate."""
    return np.asarray(-damping * np.expm1(-steps / damping))


def get_rating_range(rating_levels: Floats) -> float:
    """Return the difference in rating that corresponds to a difference of 1 in utility."""
    return float(np.ptp(rating_levels)) or 1.0


def convert_ratings_to_utility(ratings: Floats, rating_levels: Floats) -> Floats:
    """Rescale `ratings` to utilities from 0 to 1."""
    return np.asarray((ratings - rating_levels[0]) / get_rating_range(rating_levels))


def rescale_baskets(baskets: Floats, mean: float, target_mean: float) -> Floats:
    """Rescale basket sizes from `mean` to `target_mean`. Only the part above one item changes."""
    if mean - 1 < 1e-9:
        return baskets + target_mean - 1
    return 1 + (baskets - 1) * (target_mean - 1) / (mean - 1)


def rescale_probabilities(weights: Floats, target_mean: float) -> Floats:
    """Return probabilities with `target_mean` that are proportional to `weights`, capped at 1."""
    # Entry n is the factor if exactly the n largest are capped. The true n maximizes it.
    uncapped_sums = np.sort(weights).cumsum()[::-1]
    factors = (target_mean * len(weights) - np.arange(len(weights))) / uncapped_sums
    return np.asarray(np.minimum(1, weights * factors.max()))
