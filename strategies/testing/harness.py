"""The harness that runs a strategy on a generated case and records outputs and side effects."""

import copy
import pickle
import random
from functools import partial
from typing import Any, cast

import attrs
import numpy as np
from scipy import sparse

from strategies import registry
from strategies._utils.arrays import Bools, Floats, Ints
from strategies._utils.errors import InputError, prefix_errors, truncate_repr
from strategies.base import Scorer, Strategy, validate_strategy
from strategies.history import History
from strategies.impressions import IMPRESSION_DTYPES
from strategies.spec import Schedule, ServingOptions
from strategies.testing.cases import GeneratedCase


@attrs.define(kw_only=True)
class StrategyResponse:
    """One call of `recommend`, with its result and side effects.

    Attributes:
        step: The step of the case, from 1.
        visitors: The consumers served, in ascending order.
        eligible: The eligibility mask, of shape `(len(visitors), n_items)`.
        has_new_purchases: Whether the history grew since the previous call.
        slates: The return value, which is not validated.
        score_batches: The consumers and the return value of each call of `Scorer.score`.
        error: The exception raised, if any.
        modified_history: Whether the call modified the history.
        used_global_rng: Whether a global generator has advanced since the case began.
    """

    step: int
    visitors: Ints
    eligible: Bools
    has_new_purchases: bool
    slates: Any = None
    score_batches: list[tuple[Ints, Any]] = attrs.field(factory=list)
    error: BaseException | None = None
    modified_history: bool = False
    used_global_rng: bool = False

    @property
    def scores(self) -> Floats:
        """Dense scores with the shape of `eligible`, and NaN for unscored or ineligible items."""
        matrix = np.full(self.eligible.shape, np.nan)
        for consumers, scores in self.score_batches:
            rows = np.searchsorted(self.visitors, consumers)
            if sparse.issparse(scores):
                entries = cast(Any, scores).tocsr().tocoo()
                matrix[rows[entries.row], entries.col] = entries.data
            else:
                matrix[rows] = scores
        return np.where(self.eligible, matrix, np.nan)

    @property
    def output(self) -> Floats:
        """The values that checks compare: the scores, which are more sensitive, or the slates."""
        return self.scores if self.score_batches else np.asarray(self.slates, np.float64)


class StrategyHarness:
    """A strategy under test. Every run of a case uses a new instance.

    Args:
        strategy: A spec, a class or an instance.
        parameters: Its parameters. Serving options among them are ignored.

    Raises:
        InputError: If `strategy` is a schedule or cannot be constructed.
    """

    def __init__(self, strategy: Any, parameters: dict[str, Any]) -> None:
        stage, *switches = Schedule.of(strategy, **parameters).stages
        if switches:
            raise InputError(
                f"{truncate_repr(strategy)} is a schedule; check its strategies one at a time"
            )
        self.label = stage.label
        with prefix_errors(stage.name):
            _, self._parameters = ServingOptions.split_parameters(stage.parameters)
            self._stage = registry.load_stage(stage)
            instance = self._build_strategy()
        self.is_scorer = isinstance(instance, Scorer)
        self.has_warm_start = bool(getattr(instance, "warm_start", False))
        self._response_cache: dict[GeneratedCase, list[StrategyResponse]] = {}

    def get_rejection(self, case: GeneratedCase) -> InputError | None:
        """Return the error with which the strategy rejects the market of `case`, if it does."""
        try:
            self._create_strategy(case)
        except InputError as error:
            return error
        return None

    def get_responses(self, case: GeneratedCase) -> list[StrategyResponse]:
        """Return the cached result of `run_case(case)`, which is all that most checks need."""
        if case not in self._response_cache:
            self._response_cache[case] = self.run_case(case)
        return self._response_cache[case]

    def run_case(
        self, case: GeneratedCase, *, seed: int = 0, first_step: int = 1, extra_positions: int = 0
    ) -> list[StrategyResponse]:
        """Serve the steps of `case` with a new instance, and stop at the first exception.

        Args:
            case: A case whose market the strategy accepts.
            seed: The seed of each step's `rng`, together with the step.
            first_step: The first step to serve, from 1.
            extra_positions: Added to `k` on every step but the last.
        """
        initial_rng_state = _get_global_rng_state()  # taken first, to cover the constructor
        strategy = self._create_strategy(case)
        responses = []
        previous_length = 0
        steps = zip(case.steps, case.iter_histories(), strict=True)
        for step_number, (step, history) in enumerate(steps, 1):
            if step_number < first_step:
                continue
            visitors = np.array(step.visitors)
            response = StrategyResponse(
                step=step_number,
                visitors=visitors,
                eligible=history.eligibility.mask(visitors),
                has_new_purchases=len(history) > previous_length,
            )
            k = case.k if step_number == len(case.steps) else case.k + extra_positions
            rng = np.random.default_rng([seed, step_number])
            _record_recommend(strategy, history, k, rng, response)
            response.used_global_rng = _get_global_rng_state() != initial_rng_state
            responses.append(response)
            previous_length = len(history)
            if response.error:
                break
        return responses

    def _build_strategy(self) -> Strategy:
        factory = registry.load_factory(self._stage)
        with registry.provide_components(self._stage, {}):
            return registry.build_strategy(factory, self._parameters)

    def _create_strategy(self, case: GeneratedCase) -> Strategy:
        strategy = self._build_strategy()
        validate_strategy(strategy, next(case.iter_histories()).before(0))
        return strategy


def _record_recommend(
    strategy: Strategy,
    history: History,
    k: int,
    rng: np.random.Generator,
    response: StrategyResponse,
) -> None:
    """Call `strategy.recommend`, and record its result and side effects in `response`."""
    if isinstance(strategy, Scorer):
        vars(strategy)["score"] = partial(_record_score, strategy, response)
    snapshot = _serialize_history(history, response.visitors)
    try:
        slates = strategy.recommend(history, response.visitors.copy(), k, rng)
        response.slates = copy.deepcopy(slates)
    except (Exception, SystemExit) as error:
        response.error = error
    response.modified_history = _serialize_history(history, response.visitors) != snapshot


def _record_score(
    scorer: Scorer,
    response: StrategyResponse,
    history: History,
    consumers: Ints,
    rng: np.random.Generator,
) -> Any:
    """Call the class's `score`, and record copies, since the scorer may modify the originals."""
    consumers_copy = np.array(consumers)
    scores: Any = type(scorer).score(scorer, history, consumers, rng)
    scores_copy = copy.deepcopy(scores) if sparse.issparse(scores) else np.array(scores)
    response.score_batches.append((consumers_copy, scores_copy))
    return scores


def _serialize_history(history: History, visitors: Ints) -> list[bytes]:
    matrix = history.matrix
    impressions = history.impressions
    arrays = [
        *(value for value in vars(history).values() if isinstance(value, np.ndarray)),
        *(getattr(impressions, name) for name in IMPRESSION_DTYPES),
        *history.attributes.values(),
        matrix.data,
        matrix.indices,
        matrix.indptr,
        history.context,
        history.eligibility.mask(visitors),
    ]
    return [array.tobytes() for array in arrays]


def _get_global_rng_state() -> tuple[object, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002
