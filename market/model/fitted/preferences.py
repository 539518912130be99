"""The true preferences in one run of a fitted market."""

import numpy as np
import scipy  # which loads a submodule when it is first used

from market.model.fitted.follow_ups import LastBaskets
from market.model.fitted.interest import UtilityModel
from market.model.fitted.parameters import (
    FittedParameters,
    ModelName,
    convert_ratings_to_utility,
    get_rating_range,
)
from market.model.pairs import PairLayout, add_sparse_entries
from market.model.preferences.base import Preferences
from market.model.preferences.odds import ConsumerOdds, OddsCache
from market.model.random_streams import Draws
from strategies._kernels import jit_cached
from strategies._kernels.sparse_rows import AppendableSparseRows
from strategies._utils.arrays import Bools, Floats, Ints, split_batches

TIE_BREAK_SCALE = 1e-7  # far above rounding error, and far below any real difference in utility
MAX_REFERENCE_ITEMS = 5000  # in the sample from which relevance thresholds are computed
RATING_INTEREST = 1.5  # the interest in one standard deviation of predicted rating


class FittedPreferences(Preferences):
    """Preferences whose lowest ids are real. The others copy a template, without its history.

    Earlier purchases add repeat and follow-up effects to the appeal. They leave the utility
    unchanged, so that a strategy cannot raise it by a sale.

    Attributes:
        n_real_consumers: The number of consumers that come from the history.
        consumer_template_ids: The fitted consumer behind each consumer, `(n_consumers,)`.
        item_template_ids: The fitted item behind each item, `(n_items,)`.
        newcomer_pool_indices: Each newcomer's index in the pool of `Activity`.
        category_labels: The name of each category number.
    """

    thread_safe = True

    def __init__(
        self,
        parameters: FittedParameters,
        model_name: ModelName,
        *,
        neighbor_weight: float,
        selection: float,
        relevant_share: float,
        rating_noise: float,
        n_existing: int,
        n_consumers: int,
        n_items: int,
        n_launches: int,
        draws: Draws,
    ) -> None:
        """Assign a template to each consumer and item of a run.

        Args:
            parameters: The fitted parameters.
            model_name: The taste model to use.
            neighbor_weight: The weight of the neighborhood model in the interest.
            selection: The strength of the correction of predicted ratings.
            relevant_share: The fraction of the items that is relevant to a consumer.
            rating_noise: The standard deviation of a rating.
            n_existing: The number of consumers that are not newcomers. They have the lowest ids.
            n_consumers: The number of all consumers.
            n_items: The number of all items.
            n_launches: The number of items that launch during the run. They have the highest ids.
            draws: The random stream for sampling templates.
        """
        dataset = parameters.dataset
        model = parameters.get_model(model_name)
        self.rated = dataset.ratings is not None
        self._rating_levels = parameters.rating_levels
        self._rating_thresholds = model.rating_thresholds
        self._rating_noise = rating_noise
        self._quantity_model = parameters.quantity_model

        self.n_real_consumers = min(n_existing, dataset.n_consumers)
        real = np.sort(draws.of("sample").shuffled(dataset.n_consumers)[: self.n_real_consumers])
        copies = _sample_ids(draws.of("spare"), n_existing - len(real), dataset.n_consumers)
        pool = parameters.activity.template_ids
        n_newcomers = n_consumers - n_existing
        self.newcomer_pool_indices = _sample_ids(draws.of("new"), n_newcomers, len(pool))
        newcomers = pool[self.newcomer_pool_indices]
        self.consumer_template_ids = np.concatenate([real, copies, newcomers])
        templates = self.consumer_template_ids
        self._rating_mean = self._rating_std = 1.0
        if dataset.ratings is not None:
            ratings = convert_ratings_to_utility(dataset.ratings, parameters.rating_levels)
            self._rating_mean = ratings.mean()
            self._rating_std = ratings.std() or 1.0
        self._utility_model = UtilityModel(
            affinity=model.affinity.select_consumers(templates),
            rated=self.rated,
            selection=parameters.selection and parameters.selection.select_consumers(templates),
            selection_weight=selection * self._rating_std,
            neighbor_weight=neighbor_weight,
        )
        self._interest = parameters.interest and parameters.interest.select_consumers(templates)
        self.repeat_interest = parameters.interest.repeat_offset if parameters.interest else 0.0
        self._price_preference = model.price_preference[templates]

        n_initial = n_items - n_launches
        item_copies = _sample_ids(draws.of("items"), n_initial - dataset.n_items, dataset.n_items)
        initial = np.append(np.arange(dataset.n_items), item_copies)
        # Stratifying by appeal gives every run a proportional number of successful launches.
        launch_appeal = parameters.factors.launch_appeal
        launches = _sample_stratified(draws.of("launches"), n_launches, launch_appeal)
        self.item_template_ids = np.append(initial, parameters.launch_template_ids[launches])
        self._appeal = np.append(model.appeal[initial], model.launch_appeal[launches])
        relative_log_price = self._quantity_model.compute_relative_log_price(dataset.price)
        self._relative_log_price = relative_log_price[self.item_template_ids]
        self._tie_break = TIE_BREAK_SCALE * Draws("ties").uniform(np.arange(n_items))
        self.item_points = parameters.factors.affinity.item_factors[self.item_template_ids]
        self.item_units = self._quantity_model.item_units[self.item_template_ids]
        self.category_labels = list(dict.fromkeys(dataset.categories))
        if self.category_labels != [None]:
            numbers = {label: number for number, label in enumerate(self.category_labels)}
            categories = np.array([numbers[label] for label in dataset.categories])
            self.categories = categories[self.item_template_ids]

        shuffled_items = Draws("yardstick").shuffled(n_initial)
        self._reference_items = np.sort(shuffled_items[:MAX_REFERENCE_ITEMS])
        self._n_relevant = max(1, round(relevant_share * len(self._reference_items)))
        self._relevance_thresholds = np.full(n_consumers, np.nan)  # computed on first use

        self._prior_repeat_effect = model.prior_repeat_effect
        self._new_repeat_effect = model.new_repeat_effect
        self._has_repeat_effects = bool(model.prior_repeat_effect or model.new_repeat_effect)
        self._repeat_effects = AppendableSparseRows(n_consumers)
        self._last_baskets = None
        if follow_ups := parameters.follow_ups:
            self._last_baskets = LastBaskets(follow_ups.links, n_consumers)
            self._follow_up_offsets = follow_ups.offsets.take(np.arange(n_items), mode="clip")
            self._appeal += self._follow_up_offsets
        self._odds_cache = OddsCache(n_consumers, n_items)

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        return self._utility_model.predict(
            consumers, items, self.item_template_ids, self._tie_break[items]
        )

    def interest(
        self, consumers: Ints, items: Ints, utility: Floats, best_utility: Floats
    ) -> Floats:
        if self._interest is None:
            interest = RATING_INTEREST * (utility - self._rating_mean) / self._rating_std
        else:
            weight = self._utility_model.neighbor_weight
            interest = self._interest.predict(consumers, items, weight, self.item_template_ids)
        if self._last_baskets:
            interest += self._follow_up_offsets[items]
            self._last_baskets.add_effects(interest, consumers, items)
        return interest

    def relevant(self, consumers: Ints, items: Ints, utility: Floats) -> Bools:
        thresholds = self._relevance_thresholds
        pending = np.unique(consumers[np.isnan(thresholds[consumers])])
        index = len(self._reference_items) - self._n_relevant
        for batch in split_batches(len(pending), len(self._reference_items)):
            table = self.utility(pending[batch, None], self._reference_items[None])
            table.partition(index)
            # A table and a single pair may round differently, so leave a tolerance.
            thresholds[pending[batch]] = table[:, index] - 1e-14
        return utility >= thresholds[consumers]

    def appeal(self, consumers: Ints, items: Ints) -> Floats:
        appeal = self._get_base_appeal(consumers, items)
        if self._has_repeat_effects:
            add_sparse_entries(appeal, consumers, items, self._repeat_effects.rows)
        if self._last_baskets:
            self._last_baskets.add_effects(appeal, consumers, items)
        return appeal

    def get_cached_odds(self, consumers: Ints, taste: float) -> ConsumerOdds:
        """Return the odds that `utility` and `appeal` give to every item.

        Between a consumer's visits, only the effects of their purchases change.
        """
        odds = self._odds_cache.get_odds(consumers, taste, self._compute_base_odds)
        odds.add_effects(self._repeat_effects.rows.take(consumers))
        if self._last_baskets:
            odds.add_effects(self._last_baskets.get_effects(consumers))
        return odds

    def quantity(self, consumers: Ints, items: Ints, noise: Floats) -> Floats:
        return self._quantity_model.sample(
            self.consumer_template_ids[consumers], self.item_template_ids[items], noise
        )

    def rating(self, consumers: Ints, items: Ints, utility: Floats, noise: Floats) -> Floats:
        noise_std = self._rating_noise / get_rating_range(self._rating_levels)
        noisy_utility = utility + noise_std * scipy.special.ndtri(noise)
        return self._rating_levels[np.searchsorted(self._rating_thresholds, noisy_utility)]

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        for model in self._utility_model.affinity, self._utility_model.selection, self._interest:
            if model:
                model.move(consumers, self.item_template_ids[items], share)
        self._relevance_thresholds[consumers] = np.nan
        self._odds_cache.invalidate(consumers)

    def record_prior_purchases(self, consumers: Ints, items: Ints, steps: Ints) -> None:
        """Apply the effects of the history's purchases, which may contain duplicates."""
        if self._last_baskets:
            last_steps = np.zeros(len(self.consumer_template_ids), np.int64)
            np.maximum.at(last_steps, consumers, steps)
            is_last = steps == last_steps[consumers]
            self._last_baskets.replace_baskets(consumers[is_last], items[is_last])
        if self._has_repeat_effects:
            n_items = len(self._appeal)
            keys = np.sort(consumers * n_items + items)  # much faster than np.unique
            consumers, items = np.divmod(keys[np.diff(keys, prepend=-1) > 0], n_items)
            effects = np.full(len(items), self._prior_repeat_effect)
            self._repeat_effects.insert(consumers, items, effects)

    def record_purchases(self, consumers: Ints, items: Ints) -> None:
        """Apply the effects of one step's purchases."""
        if self._last_baskets:
            self._last_baskets.replace_baskets(consumers, items)
        if self._has_repeat_effects:
            effects = np.full(len(items), self._new_repeat_effect)
            self._repeat_effects.insert(consumers, items, effects)

    def _compute_base_odds(self, consumers: Ints, taste: float) -> ConsumerOdds:
        pairs = consumers[:, None], np.arange(len(self._appeal))[None, :]
        return ConsumerOdds.from_values(taste, self.utility(*pairs), self._get_base_appeal(*pairs))

    def _get_base_appeal(self, consumers: Ints, items: Ints) -> Floats:
        """Return the appeal without the effects of earlier purchases."""
        layout = PairLayout.from_ids(consumers, items)
        appeal = np.empty(layout.shape)
        _write_appeal(
            layout.as_table(appeal),
            layout.align_consumer_values(self._price_preference[consumers]),
            layout.align_item_values(self._relative_log_price[items]),
            layout.align_item_values(self._appeal[items]),
        )
        return appeal


@jit_cached
def _write_appeal(
    table: Floats, price_preference: Floats, relative_log_price: Floats, item_appeal: Floats
) -> None:
    for row in range(len(table)):
        row_price = relative_log_price[row % len(item_appeal)]
        row_appeal = item_appeal[row % len(item_appeal)]
        for column in range(len(row_appeal)):
            table[row, column] = price_preference[row] * row_price[column] + row_appeal[column]


def _sample_ids(draws: Draws, count: int, n_ids: int) -> Ints:
    """Sample `count` ids below `n_ids` uniformly, with replacement."""
    return (draws.uniform(np.arange(count)) * n_ids).astype(np.int64)


def _sample_stratified(draws: Draws, count: int, values: Floats) -> Ints:
    """Sample `count` indices at evenly spaced quantiles of `values`, in random order."""
    quantiles = (draws.shuffled(count) + draws.uniform(np.zeros(1, int))) / max(1, count)
    return np.argsort(values)[(quantiles * len(values)).astype(np.int64)]
