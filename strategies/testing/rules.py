"""The conformance rules. Each runs a case and yields a message for every violation."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
from scipy import sparse

from strategies._utils.arrays import EMPTY, Bools, Floats, Ints
from strategies._utils.plugins import find_user_frame
from strategies.testing import cases
from strategies.testing.cases import GeneratedCase, SessionEvent
from strategies.testing.harness import StrategyHarness, StrategyResponse

Violations = Iterator[str]
RuleFunction = Callable[[StrategyHarness, GeneratedCase], Violations]

SCORE_TOLERANCE = 1e-6  # relative and absolute, because the order of a sum changes its rounding
MAX_SEEDS = 12  # tried before a difference is considered deterministic


@attrs.frozen
class Rule:
    """One requirement on a strategy.

    Attributes:
        name: The name that `recmarket check` prints.
        find_violations: The test. Its docstring is shown to the user as the rule's description.
        advice: How to fix a violation.
        is_prerequisite: Whether later rules can be evaluated only if this one holds.
        transform_case: Reduces a generated case to the situation that the rule covers.
        is_applicable: Whether the rule applies to a strategy.
    """

    name: str
    find_violations: RuleFunction
    advice: str
    is_prerequisite: bool = False
    transform_case: Callable[[GeneratedCase], GeneratedCase] = lambda case: case
    is_applicable: Callable[[StrategyHarness], bool] = lambda harness: True


class _Slate(NamedTuple):
    """One row of a response's slates."""

    items: Ints
    response: StrategyResponse
    row: int

    def __str__(self) -> str:
        consumer = self.response.visitors[self.row]
        return f"step {self.response.step}: consumer {consumer} got {self.items.tolist()}"


RULES: list[Rule] = []


def register_rule(name: str, *, advice: str, **options: Any) -> Callable[[RuleFunction], None]:
    """Return a decorator that appends a rule to `RULES`. `options` are fields of `Rule`."""
    return lambda function: RULES.append(Rule(name, function, advice, **options))


@register_rule(
    "history_unchanged",
    advice="The history is shared with the site. Copy an array or the matrix before modifying it.",
    is_prerequisite=True,
)
def check_history_unchanged(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy does not modify the history."""
    for response in harness.get_responses(case):
        is_frozen_error = isinstance(response.error, attrs.exceptions.FrozenError)
        if response.modified_history:
            yield f"step {response.step}: the history was modified"
        elif is_frozen_error or "read-only" in str(response.error):
            yield from _format_errors([response])


@register_rule(
    "right_shape",
    advice="Return an integer array of shape (len(consumers), k), padded with -1. Scores have "
    "shape (len(consumers), history.n_items), or (history.n_items,) if all consumers share them.",
    is_prerequisite=True,
)
def check_output_shape(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """For each consumer, the strategy returns k item ids or a score for every item."""
    for response in harness.get_responses(case):
        prefix = f"step {response.step}"
        for consumers, scores in response.score_batches:
            is_shared = scores.shape == (case.n_items,) and not sparse.issparse(scores)
            expected = len(consumers), case.n_items
            if not is_shared and scores.shape != expected:
                yield f"{prefix}: the scores have shape {scores.shape}, expected {expected}"
        if not response.error:
            shape = np.array(response.slates, object).shape
            expected = len(response.visitors), case.k
            if shape != expected:
                yield f"{prefix}: the slates have shape {shape}, expected {expected}"
            elif (dtype := np.asarray(response.slates).dtype).kind not in "iu":
                yield f"{prefix}: the slates have dtype {dtype}, expected integers"


@register_rule(
    "empty_history",
    advice="A run starts with an empty history, for which NaN scores or slates of -1 are valid. If "
    "the market is too small, or its features or labels are None, reject it by raising InputError "
    "in accept. Use --scenario to check a model that requires specific items.",
    is_prerequisite=True,
    transform_case=cases.make_empty_history_case,
)
def check_empty_history(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy handles a history with no purchases."""
    return _format_errors(harness.get_responses(case))


@register_rule(
    "cold_consumer",
    advice="Size arrays by history.n_consumers, and return NaN scores or a slate of -1 for a new "
    "consumer.",
    is_prerequisite=True,
    transform_case=cases.make_cold_consumer_case,
)
def check_cold_consumer(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy handles a consumer who is not in the history."""
    return _format_errors(harness.get_responses(case))


@register_rule(
    "exhausted_catalogue",
    advice="A consumer may have fewer than k eligible items, or none. Pad the slate with -1. If "
    "the market is too small for the strategy, reject it by raising InputError in accept.",
    is_prerequisite=True,
    transform_case=cases.make_exhausted_catalog_case,
)
def check_exhausted_catalog(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy handles a consumer who owns every item."""
    return _format_errors(harness.get_responses(case))


@register_rule(
    "whole_run",
    advice="Handle this case, or reject such a market by raising InputError in accept.",
    is_prerequisite=True,
)
def check_multiple_steps(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy handles repeats, product pages, carts, items off sale and stale histories."""
    return _format_errors(harness.get_responses(case))


@register_rule(
    "existing_items",
    advice="Item ids are from 0 to history.n_items - 1, and -1 marks an empty position.",
    is_prerequisite=True,
)
def check_item_ids(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """Every item id on a slate is in range."""
    for slate in _iter_slates(harness.get_responses(case)):
        for item in slate.items[(slate.items < EMPTY) | (slate.items >= case.n_items)]:
            yield f"{slate}, but item {item} does not exist"


@register_rule("distinct_items", advice="Pad a short slate with -1, not with an item id.")
def check_distinct_items(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """No slate has a duplicate item."""
    for slate in _iter_slates(harness.get_responses(case)):
        items = slate.items[slate.items != EMPTY]
        if len(set(items)) < len(items):
            yield f"{slate}, which has a duplicate item"


@register_rule(
    "eligible_items",
    advice="Filter by history.eligibility.mask(consumers) on every call, or subclass Scorer. The "
    "history's purchases are not sufficient, because they may be stale.",
)
def check_eligible_items(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """No slate has an item that is owned, off sale, the product page's own, or in the cart."""
    for slate in _iter_slates(harness.get_responses(case)):
        step = case.steps[slate.response.step - 1]
        consumer = int(slate.response.visitors[slate.row])
        ineligible_items = np.flatnonzero(~slate.response.eligible[slate.row])
        for item in np.intersect1d(slate.items, ineligible_items):
            if item in step.off_sale:
                yield f"{slate}, but item {item} is off sale"
            elif item == step.context:
                yield f"{slate}, but is on the product page of item {item}"
            elif (
                step.placement == "cart"
                and SessionEvent(consumer, "basket", item) in step.session_events
            ):
                yield f"{slate}, but has item {item} in the cart"
            else:
                yield f"{slate}, but already owns item {item}"


@register_rule(
    "full_slates",
    advice="Remove ineligible items before selecting the top k, and put any -1 at the end.",
)
def check_full_slates(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """A position is empty only if the strategy has no further candidate."""
    responses = harness.get_responses(case)
    longer_responses = responses
    if not any(response.score_batches for response in responses):
        # Without scores, the candidates are counted by requesting longer slates.
        longer_k = case.k + min(case.n_items, cases.MAX_ITEMS)
        longer_responses = harness.run_case(attrs.evolve(case, k=longer_k))
        yield from _format_errors(longer_responses)
    slate_pairs = zip(_iter_slates(responses), _iter_slates(longer_responses), strict=False)
    for slate, longer_slate in slate_pairs:
        if slate.response.score_batches:
            candidate_count = np.count_nonzero(~np.isnan(slate.response.scores[slate.row]))
        else:
            candidate_count = np.count_nonzero(longer_slate.items != EMPTY)
        if (slate.items[:candidate_count] == EMPTY).any():
            yield f"{slate}, but the strategy's candidate count is {candidate_count}"


@register_rule(
    "sorted_by_score",
    advice="Do not override Scorer.recommend. A strategy that reranks should not subclass Scorer.",
    is_applicable=lambda harness: harness.is_scorer,
)
def check_sorted_by_score(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """A scorer's slate has its top-scoring items, in descending order."""
    for slate in _iter_slates(harness.get_responses(case)):
        scores = slate.response.scores[slate.row]
        actual = scores[slate.items[slate.items != EMPTY]]
        expected = -np.sort(-scores)[: len(actual)]
        if slate.response.score_batches and not np.array_equal(actual, expected, equal_nan=True):
            yield f"{slate}, but the scores are {_format_array(scores)}"


@register_rule(
    "no_global_randomness",
    advice="Sample from the rng argument, and seed a library with int(rng.integers(2**31)).",
)
def check_global_rng_unused(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The strategy does not use the global generators of `random` and `numpy.random`."""
    for response in harness.get_responses(case):
        if response.used_global_rng:
            yield f"step {response.step}: the state of random or numpy.random changed"


@register_rule(
    "repeats_with_seed",
    advice="Sample only from the rng argument, never from an unseeded generator, and keep state on "
    "the instance, not on its class or module.",
    is_prerequisite=True,
)
def check_reproducibility(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The same run with the same seed gives the same slates."""
    for first, second in zip(harness.get_responses(case), harness.run_case(case), strict=False):
        yield from _format_errors([first, second])
        for expected, actual in (first.slates, second.slates), (first.output, second.output):
            if _find_differences(expected, actual).any():
                yield (
                    f"step {first.step}: the first run returned {_format_array(expected)}, "
                    f"and the second {_format_array(actual)}"
                )


@register_rule(
    "no_own_tally",
    advice="Read impressions from history.impressions. With exploration, fallback, a switch or an "
    "A/B test, they differ from the slates that the strategy returned.",
)
def check_slate_independence(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """The output depends on the site's impressions, not on the strategy's previous slates."""
    baseline = harness.get_responses(case)[-1]
    perturbed = harness.run_case(case, extra_positions=2)[-1]
    yield from _format_errors([baseline, perturbed])
    if _find_differences(baseline.output, perturbed.output).any():
        yield (
            f"step {baseline.step}: the output was {_format_array(baseline.output)}, but with the "
            f"same history and a larger k on previous steps it is {_format_array(perturbed.output)}"
        )


@register_rule(
    "incremental_equals_fresh",
    advice="Read new entries with a Cursor, and update all state that depends on them. If a model "
    "or random samples are meant to persist between steps, set warm_start = True on the class.",
    is_applicable=lambda harness: not harness.has_warm_start,
)
def check_incremental_updates(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """An instance that served previous steps returns the same output as a new instance."""
    for incremental in harness.get_responses(case)[1:]:
        if not incremental.has_new_purchases:
            continue  # it may validly keep a fit that used a previous step's seed
        truncated_case = attrs.evolve(case, steps=case.steps[: incremental.step])
        (fresh,) = harness.run_case(truncated_case, first_step=incremental.step)
        yield from _format_errors([incremental, fresh])
        if _find_differences(incremental.output, fresh.output).any():
            yield (
                f"step {incremental.step}: the output was {_format_array(incremental.output)}, "
                f"but a new instance returns {_format_array(fresh.output)}"
            )


@register_rule(
    "batch_independent",
    advice="Compute each row from the history and that row's consumer only. The site may split "
    "visitors into any batches.",
)
def check_batch_independence(harness: StrategyHarness, case: GeneratedCase) -> Violations:
    """Apart from randomness, a consumer's output does not depend on the rest of the batch."""
    batch = case.active_consumers
    consumer = case.steps[-1].visitors[-1]
    outputs: list[list[Floats]] = []  # by seed: the consumer's row in the batch, and alone
    for seed in range(MAX_SEEDS):
        (batched,) = harness.run_case(case.merge_steps(batch), seed=seed)
        (single,) = harness.run_case(case.merge_steps((consumer,)), seed=seed)
        yield from _format_errors([batched, single])
        outputs.append([batched.output[batch.index(consumer)], single.output[0]])
        is_random = _find_differences(np.array(outputs), np.array(outputs[0])).any(axis=(0, 1))
        if not (_find_differences(*outputs[0]) & ~is_random).any():
            return
    batched_output, single_output = outputs[0]
    yield (
        f"after all steps, the output for consumer {consumer} is {_format_array(single_output)} "
        f"alone, but {_format_array(batched_output)} in the batch {list(batch)}"
    )


def _iter_slates(responses: list[StrategyResponse]) -> Iterator[_Slate]:
    for response in responses:
        if not response.error:
            for row, items in enumerate(np.asarray(response.slates)):
                yield _Slate(items, response, row)


def _format_errors(responses: list[StrategyResponse]) -> Violations:
    """Yield each exception, with its innermost frame in the user's file if there is one."""
    for response in responses:
        if error := response.error:
            frame = find_user_frame(error) or traceback.extract_tb(error.__traceback__)[-1]
            yield (
                f"step {response.step}: {type(error).__name__}: {error}\n"
                f"at {frame.filename}:{frame.lineno}: {frame.line}"
            )


def _find_differences(first: Floats, second: Floats) -> Bools:
    return ~np.isclose(first, second, rtol=SCORE_TOLERANCE, atol=SCORE_TOLERANCE, equal_nan=True)


def _format_array(values: Floats) -> str:
    """Format an array on one line."""
    return " ".join(np.array2string(np.asarray(values), precision=6, separator=", ").split())
