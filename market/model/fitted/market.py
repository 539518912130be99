"""The `taste` table of a fitted scenario, which sets up a run from the fitted parameters."""

from functools import partial
from typing import Annotated, Any

import attrs
import numpy as np

from market.model.dynamics.base import Dynamic
from market.model.features import MAX_METADATA_FEATURES
from market.model.fitted.dynamics import ActivityDynamic, CalendarDynamic
from market.model.fitted.interest import DEFAULT_NEIGHBOR_WEIGHT, DEFAULT_SELECTION
from market.model.fitted.parameters import FittedParameters, ModelName
from market.model.fitted.preferences import FittedPreferences
from market.model.preferences.odds import MAX_CACHED_CELLS
from market.model.random_streams import Draws
from market.model.setup import MarketSetup, PriorPurchases
from market.model.tables import ConsumerTable, ItemTable
from market.model.world import World
from strategies._utils.arrays import EMPTY
from strategies._utils.errors import InputError
from strategies._utils.validation import Probability, Range, Weight, config_class
from strategies.memory import MemoryRequirements, RunSize


@config_class
class FittedMarket:
    """A market that `fit` estimated from an imported history.

    Attributes:
        arrays: The path of the `.npz` file, relative to the scenario file.
        digest: The expected digest of its arrays.
        model: The taste model.
        neighbor_weight: The weight of the neighborhood model, against the factor model, in the
            consumers' interest.
        selection: For ratings, the share of an item's mean rating that is replaced by each
            consumer's interest in it, as in `UtilityModel`.
        relevant_share: The fraction of the items, by utility, that is relevant to a consumer.
        noise: The standard deviation of a rating, on the rating scale.
        launches: The number of new items in a step.
        loaded_parameters: The contents of `arrays`. They are loaded with the scenario and pickled
            with it, so that a worker on another machine does not need the file.
    """

    arrays: str
    digest: str
    model: ModelName = "factors"
    neighbor_weight: Probability = DEFAULT_NEIGHBOR_WEIGHT
    selection: Annotated[float, Range(0, 10)] = DEFAULT_SELECTION
    relevant_share: Annotated[float, Range(0.0001, 1)] = 0.05
    noise: Weight | None = None
    launches: Annotated[float, Range(0, 1_000_000)] = 0.0
    loaded_parameters: FittedParameters | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def parameters(self) -> FittedParameters:
        if self.loaded_parameters is None:
            raise InputError(
                f"taste.arrays {self.arrays!r} is not loaded; "
                "create a fitted scenario with load_scenario or fit"
            )
        return self.loaded_parameters

    def count_launches(self, steps: int) -> int:
        """Return the number of new items in a run of `steps` steps."""
        return round(self.launches * steps)

    def complete_size(self, size: RunSize) -> RunSize:
        """Add the history's purchases and the fitted dimensions to `size`."""
        dataset = self.parameters.dataset
        prior_counts = np.bincount(dataset.consumers).astype(float)
        sampled_fraction = min(1, size.consumers / dataset.n_consumers)
        new_count = size.purchases / size.consumers
        prior_pairs = sampled_fraction * prior_counts @ (prior_counts + 2 * new_count)
        return attrs.evolve(
            size,
            purchases=size.purchases + sampled_fraction * len(dataset),
            item_pairs=size.item_pairs + prior_pairs,
            rated=dataset.ratings is not None,
            categories=len(set(dataset.categories) - {None}),
            dimensions=self.parameters.factors.affinity.item_factors.shape[1],
            listed_features=MAX_METADATA_FEATURES,
        )

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the bytes of the odds, factors and features. The engine counts the history."""
        return {
            "consumers.count or items.count": 4
            * min(MAX_CACHED_CELLS, size.consumers * size.items),
            "consumers.count": 16 * size.dimensions * size.consumers,
            "items.count": (40 * size.dimensions + 16 * size.listed_features) * size.items,
        }

    def initialize(
        self,
        population: ConsumerTable,
        n_existing: int,
        items: ItemTable,
        n_steps: int,
        draws: Draws,
    ) -> MarketSetup:
        """Fill a run's tables with the fitted consumers and items.

        Args:
            population: The run's consumers, modified in place.
            n_existing: The number of consumers that are not newcomers. They have the lowest ids.
            items: The run's items, modified in place.
            n_steps: The length of the run.
            draws: The random stream for sampling templates.
        """
        parameters = self.parameters
        dataset = parameters.dataset
        n_consumers = len(population.joined)
        n_items = len(items.launched)
        n_launches = self.count_launches(n_steps)
        launch_delays = (np.arange(n_launches) + 0.5) * n_steps // max(1, n_launches)
        items.launched[n_items - n_launches :] = 1 + launch_delays
        preferences = FittedPreferences(
            parameters,
            self.model,
            neighbor_weight=self.neighbor_weight,
            selection=self.selection,
            relevant_share=self.relevant_share,
            rating_noise=self.noise or 0.0,
            n_existing=n_existing,
            n_consumers=n_consumers,
            n_items=n_items,
            n_launches=n_launches,
            draws=draws,
        )
        real_consumers = preferences.consumer_template_ids[: preferences.n_real_consumers]
        labels = [dataset.consumer_labels[consumer] for consumer in real_consumers]
        population.labels = _pad_labels(labels, n_consumers)
        population.history_ids = real_consumers
        if dataset.segments:
            template_ids = preferences.consumer_template_ids.tolist()
            population.history_segments = [dataset.segments[index] for index in template_ids]
        self._set_item_attributes(items, preferences)

        # The names of dynamics are hashed into their seeds.
        dynamics: dict[str, Dynamic] = {
            "(routines)": ActivityDynamic(parameters, preferences, population, n_existing, n_steps)
        }
        if parameters.calendar:
            calendar = CalendarDynamic(parameters.calendar, parameters.activity, dataset, n_steps)
            calendar.schedule_arrivals(population, n_existing)
            dynamics["(calendar)"] = calendar
        links = parameters.get_model(self.model).links
        return MarketSetup(
            preferences,
            dynamics,
            get_prior_purchases=partial(self._load_prior_purchases, preferences),
            links=links.build_item_links(n_items) if links else None,
            basket_dispersion=parameters.activity.basket_dispersion,
        )

    def _set_item_attributes(self, items: ItemTable, preferences: FittedPreferences) -> None:
        dataset = self.parameters.dataset
        template_ids = preferences.item_template_ids
        items.labels = _pad_labels(dataset.item_labels, len(template_ids))
        if any(dataset.titles):
            items.titles = _pad_labels(dataset.titles, len(template_ids))
        items.category_labels = _pad_labels(preferences.category_labels, 0)
        if dataset.price is not None:
            items.price = dataset.price[template_ids]
        if dataset.margin is not None:
            items.margin = dataset.margin[template_ids]
        if dataset.sellers:
            items.seller_labels = sorted({label for label in dataset.sellers if label is not None})
            numbers: dict[str | None, int] = {
                label: number for number, label in enumerate(items.seller_labels)
            }
            sellers = np.array([numbers.get(label, EMPTY) for label in dataset.sellers])
            items.seller = sellers[template_ids]

    def _load_prior_purchases(self, preferences: FittedPreferences, world: World) -> PriorPurchases:
        """Return the history, except for consumers who join later and items that launch later."""
        dataset = self.parameters.dataset
        present = np.flatnonzero(world.consumers.joined[: preferences.n_real_consumers] <= 1)
        run_ids = np.full(dataset.n_consumers, EMPTY)
        run_ids[preferences.consumer_template_ids[present]] = present
        prior = dataset.select_rows(
            (run_ids[dataset.consumers] != EMPTY) & (world.items.launched[dataset.items] <= 0)
        )
        consumers = run_ids[prior.consumers]
        preferences.record_prior_purchases(consumers, prior.items, prior.steps)
        steps = prior.steps - dataset.last_step
        return PriorPurchases(consumers, prior.items, prior.ratings, steps, prior.units, prior.paid)


def _pad_labels(labels: list[Any], length: int) -> list[Any]:
    return labels + [None] * (length - len(labels))
