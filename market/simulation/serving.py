"""The serving of one strategy's slates, with exploration, fallback and propensities."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from market.config.schema import FallbackKind
from market.model.random_streams import Draws
from market.simulation.choices import ChoiceDispatcher
from market.simulation.exploration import ExplorationPolicy, Propensities, merge_slates
from market.simulation.fallback import Fallback, compute_fallback_propensities, fill_limited_slates
from market.simulation.ranking import SlatePositions, iter_rankings, rank_by_position
from strategies import registry
from strategies._utils.arrays import EMPTY, Bools, Floats, Ints, split_batches
from strategies._utils.errors import InputError, prefix_errors, wrap_errors
from strategies.base import (
    Scorer,
    get_strategy_propensities,
    is_score_ranked,
    request_slates,
    validate_strategy,
)
from strategies.history import History
from strategies.rules import get_category_limit, restrict_history
from strategies.spec import ServingOptions, Stage


class ServedSlates(NamedTuple):
    """Slates, with the origin of each position.

    Attributes:
        items: Item ids of shape `(n_consumers, k)`, padded with -1.
        explored: Whether exploration filled each position.
        fallback: Whether the strategy left each position empty.
        propensities: Shape `(2, n_consumers, k)`: conditional, then marginal. None if all are
            unknown.
        teams: Whether the second arm filled each position. None unless the slates are interleaved.
    """

    items: Ints
    explored: Bools
    fallback: Bools
    propensities: Floats | None = None
    teams: Bools | None = None

    @classmethod
    def from_parts(
        cls, parts: Sequence[tuple[Ints | slice, "ServedSlates"]], row_count: int, k: int
    ) -> Self:
        """Assemble `row_count` slates from pairs of row indices and their slates."""
        if len(parts) == 1:
            _, part = parts[0]
            if len(part.items) == row_count:
                return cls(*part)
        items = np.full((row_count, k), EMPTY)
        explored = np.zeros((row_count, k), bool)
        fallback = np.zeros((row_count, k), bool)
        propensities = None
        if any(part.propensities is not None for _, part in parts):
            propensities = np.full((2, row_count, k), np.nan)
        for rows, part in parts:
            items[rows] = part.items
            explored[rows] = part.explored
            fallback[rows] = part.fallback
            if propensities is not None and part.propensities is not None:
                propensities[:, rows] = part.propensities
        return cls(items, explored, fallback, propensities)

    def interleave(self, second: "ServedSlates", teams: Bools, n_items: int) -> "ServedSlates":
        """Merge these slates with `second`, which fills the positions where `teams` is true."""
        items, source_positions = merge_slates(self.items, second.items, teams, n_items)

        def merge_flags(first_flags: Bools, second_flags: Bools) -> Bools:
            return np.where(
                teams,
                np.take_along_axis(second_flags, source_positions, axis=1),
                np.take_along_axis(first_flags, source_positions, axis=1),
            )

        explored = merge_flags(self.explored, second.explored)
        fallback = merge_flags(self.fallback, second.fallback)
        return ServedSlates(items, explored, fallback, teams=teams)


class StrategyRunner:
    """Constructs the strategy of one stage of a schedule, and serves its slates.

    Args:
        stage: The strategy, its parameters and its start condition.
        defaults: The scenario's default parameters, by registered strategy name.
        fallback: The value of `site.fallback`.

    Attributes:
        strategy: The constructed strategy.
        parameters: All of its parameters and serving options, including defaults.
        oracle: The `Oracle` that the user requested as the strategy or its base, if any.
        fallback: Fills the positions that the strategy leaves empty.

    Raises:
        InputError: If the strategy cannot be constructed with these parameters.
    """

    def __init__(
        self,
        stage: Stage,
        defaults: Mapping[str, Mapping[str, Any]],
        fallback: FallbackKind = "random",
    ) -> None:
        self.stage = stage
        self.label = stage.label
        self.fallback = Fallback(fallback)
        stage = registry.load_stage(stage)
        factory = registry.load_factory(stage)
        with prefix_errors(stage.name), registry.provide_components(stage, defaults):
            self._options, parameters = ServingOptions.split_parameters(
                {**stage.get_defaults(defaults), **stage.parameters}
            )
            self.strategy = registry.build_strategy(factory, parameters)
            self.oracle = _find_requested_oracle(self.strategy, parameters)
            self.parameters = registry.resolve_parameters(factory, parameters) | attrs.asdict(
                self._options
            )
            if "explore_with" in stage.parameters and "explore" not in {
                *stage.get_defaults(defaults),
                *stage.parameters,
            }:
                raise InputError("explore_with would have no effect: also set explore")
            if self._options.explore_with == "softmax" and not is_score_ranked(self.strategy):
                raise InputError("explore_with=softmax needs a strategy that ranks by its scores")
            self._category_limit = get_category_limit(self.strategy)
            if self._options.explore and self._category_limit:
                raise InputError("explore could exceed max_per_category; set only one of them")

    def attach(self, choices: ChoiceDispatcher, history: History) -> None:
        """Give an oracle the true model, and let the strategy reject `history` before serving."""
        if self.oracle:
            self.oracle.choices = choices
        with prefix_errors(self.label):
            validate_strategy(self.strategy, history, self.stage.parameters)

    def serve(
        self,
        history: History,
        step: int,
        consumers: Ints,
        k: int,
        impression_counts: Ints,
        draws: Draws,
    ) -> ServedSlates:
        """Return a slate for each of `consumers`.

        Args:
            history: The current history. With the option `refresh`, the strategy gets an older one.
            step: The current step.
            consumers: The ids of the requesting consumers.
            k: The slate size.
            impression_counts: Each item's impressions so far, with shape `(n_items,)`.
            draws: The round's random stream.

        Raises:
            RunError: If the strategy fails, or returns invalid slates or propensities.
        """
        history = self._get_visible_history(history, step)
        with wrap_errors(f"strategy {self.label}"):
            if self._options.explore:
                policies = self._iter_policies(history, consumers, k, impression_counts, draws)
                parts = [(rows, _sample_served_slates(policy, k)) for rows, policy in policies]
                return ServedSlates.from_parts(parts, len(consumers), k)
            rng = draws.of("strategy").generator()
            slates = request_slates(self.strategy, history, consumers, k, rng)
            propensities = self._get_reported_propensities(history, consumers, slates)
        fallback = self.fallback if self._has_fallback else None
        if self._category_limit:
            slates, is_fallback = fill_limited_slates(
                slates, consumers, history, fallback, draws, self._category_limit
            )
            return ServedSlates(slates, np.zeros(slates.shape, bool), is_fallback)
        return apply_fallback(slates, consumers, history, fallback, draws, propensities)

    def evaluate_propensities(
        self,
        history: History,
        step: int,
        consumers: Ints,
        k: int,
        impression_counts: Ints,
        draws: Draws,
        entries: SlatePositions,
    ) -> tuple[ServedSlates, Propensities]:
        """Evaluate this strategy as the target of an off-policy estimate.

        `entries` holds another policy's slates for `consumers`. See `serve` for the rest.

        Returns:
            This strategy's slates, and its propensity for each of `entries`.
        """
        if self._category_limit:  # the limit has no closed form, so one sample is the policy
            served = self.serve(history, step, consumers, k, impression_counts, draws)
            ranking = rank_by_position(served.items, consumers, history.eligibility)
            policy = ExplorationPolicy(ranking, self._options, impression_counts, draws, None)
            return served, policy.compute_propensities(entries)
        parts = []
        propensities = np.zeros((2, len(entries.rows)))
        history = self._get_visible_history(history, step)
        policies = self._iter_policies(history, consumers, k, impression_counts, draws)
        with wrap_errors(f"strategy {self.label}"):
            for rows, policy in policies:
                entry_slice, batch_entries = entries.select_rows(rows)
                parts.append((rows, ServedSlates(*policy.sample_slates(k))))
                propensities[:, entry_slice] = policy.compute_propensities(batch_entries)
        return ServedSlates.from_parts(parts, len(consumers), k), Propensities(*propensities)

    @property
    def _has_fallback(self) -> bool:
        return bool(getattr(self.strategy, "fallback", True))

    def _get_visible_history(self, history: History, step: int) -> History:
        """Return `history` as of the strategy's last refresh, without what its rules exclude."""
        refresh = self._options.refresh
        if refresh > 1:
            history = history.before(step - (step - 1) % refresh)
        return restrict_history(self.strategy, history)

    def _get_reported_propensities(
        self, history: History, consumers: Ints, slates: Ints
    ) -> Floats | None:
        conditional = get_strategy_propensities(
            self.strategy, "propensities", history, consumers, slates
        )
        if conditional is None:
            return None
        marginal = get_strategy_propensities(
            self.strategy, "marginal_propensities", history, consumers, slates
        )
        if marginal is None:  # the two are equal at the first position
            marginal = np.where(np.arange(slates.shape[1]) == 0, conditional, np.nan)
        return np.stack([conditional, marginal])

    def _iter_policies(
        self, history: History, consumers: Ints, k: int, impression_counts: Ints, draws: Draws
    ) -> Iterator[tuple[slice, ExplorationPolicy]]:
        """Yield batches of `consumers` as slices, each with its policy."""
        row_width = history.n_items if self._options.explore_with == "softmax" else k
        rng = draws.of("strategy").generator()
        for rows, ranking in iter_rankings(self.strategy, history, consumers, k, rng):
            for batch in split_batches(len(ranking.consumers), row_width):
                batch_ranking = ranking.select_rows(batch)
                fallback = None
                if self._has_fallback:
                    fallback = self.fallback.rank_items(history, batch_ranking.consumers, draws)
                policy = ExplorationPolicy(
                    batch_ranking, self._options, impression_counts, draws, fallback
                )
                start = rows.start + batch.start
                yield slice(start, start + len(batch_ranking.consumers)), policy


class Oracle(Scorer):
    """A ranking by the true expected gain, or else utility: a ceiling that no site could run."""

    choices: ChoiceDispatcher | None = None  # `StrategyRunner` sets it for this exact class only

    def accept(self, history: History) -> None:
        """Raise `InputError` unless the site has provided the true preferences."""
        self._require_choices()

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        """Return the true scores, with shape `(len(consumers), n_items)`."""
        return self._require_choices().compute_oracle_scores(consumers)

    def _require_choices(self) -> ChoiceDispatcher:
        if self.choices is None:
            raise InputError(
                "the oracle needs true tastes, which the site provides only if you request it by "
                "name: as the strategy, or with the parameter base=oracle"
            )
        return self.choices


def apply_fallback(
    slates: Ints,
    consumers: Ints,
    history: History,
    fallback: Fallback | None,
    draws: Draws,
    propensities: Floats | None = None,
) -> ServedSlates:
    """Fill the empty positions of `slates` in place with eligible items.

    Args:
        slates: Item ids of shape `(len(consumers), k)`, with -1 for an empty position.
        consumers: The consumer of each slate.
        history: Provides the eligibility and the sales.
        fallback: The site's fallback, or None to leave the positions empty.
        draws: The round's random stream.
        propensities: The strategy's, as in `ServedSlates`. Those of the fallback are written to it.
    """
    is_fallback = slates == EMPTY
    if fallback and is_fallback.any():
        rows = np.flatnonzero(is_fallback.any(axis=1))
        ranking = fallback.rank_items(history, consumers[rows], draws)
        strategy_slates = slates[rows]
        filled_slates = strategy_slates.copy()
        ranking.fill_empty_positions(filled_slates)
        slates[rows] = filled_slates
        if propensities is None:
            propensities = np.full((2, *slates.shape), np.nan)
        conditional, marginal = propensities
        conditional[is_fallback], marginal[is_fallback] = compute_fallback_propensities(
            ranking, strategy_slates, filled_slates
        )
    return ServedSlates(slates, np.zeros(slates.shape, bool), is_fallback, propensities)


def _sample_served_slates(policy: ExplorationPolicy, k: int) -> ServedSlates:
    items, explored, fallback = policy.sample_slates(k)
    entries = SlatePositions.from_slates(items)
    propensities = np.full((2, *items.shape), np.nan)
    propensities[:, entries.rows, entries.positions] = policy.compute_propensities(entries)
    return ServedSlates(items, explored, fallback, propensities)


def _find_requested_oracle(strategy: object, parameters: Mapping[str, Any]) -> Oracle | None:
    """Return the oracle that the user named. A plugin's default base or subclass does not count."""
    if parameters.get("base") == "oracle":
        strategy = getattr(strategy, "ranker", None)
    return strategy if type(strategy) is Oracle else None
