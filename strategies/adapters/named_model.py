"""The base class of an adapter that runs any of a library's models by name."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
from scipy import sparse

from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError, make_unknown_name_error, prefix_errors
from strategies._utils.validation import validate_value
from strategies.adapters.base import Adapter, FeedbackMatrix, Predictor, build_positive_feedback
from strategies.adapters.isolation import isolate_global_state
from strategies.history import Feedback, History
from strategies.memory import MemoryRequirements, RunSize

TRIAL_SIZE = 64  # consumers and items, above the 50 factors of the libraries' defaults
TRIAL_PURCHASES_PER_CONSUMER = 4
BYTES_PER_ITEM_PAIR = {"EASE": 32, "EASEScorer": 16}

_validated_specs: set[str] = set()  # those that have passed a trial in this process


@attrs.frozen
class TrainingData:
    """The feedback of the consumers and items that have any, each indexed from 0 in order of id.

    Attributes:
        feedback: The kind of feedback in the history.
        matrix: Each pair's latest rating, or the strength of its positive feedback.
        consumers: The consumer of each purchase of a pair in `matrix`, oldest first.
        items: The item of each such purchase.
        steps: The step of each such purchase.
    """

    feedback: Feedback
    matrix: FeedbackMatrix
    consumers: Ints
    items: Ints
    steps: Ints


class NamedModelAdapter(Adapter):
    """Base class for a strategy whose parameters are a model's name and the model's parameters.

    Both may come from an untrusted scenario file, and some of the libraries' classes unpickle or
    write the path that a parameter names. So the models are listed, and so are the parameters that
    accept a string.

    Attributes:
        models: The names of the supported models.
        string_parameters: The parameters whose value the library looks up among fixed options.
    """

    models: ClassVar[Collection[str]]
    string_parameters: ClassVar[Collection[str]]

    def __init__(self, model: str, parameters: Mapping[str, Any]) -> None:
        self.require_package()
        self.model = model
        self.parameters = dict(parameters)
        self._validate()

    @abstractmethod
    def list_parameters(self) -> Collection[str]:
        """Return the names of the parameters of `model` that a user may set."""

    @abstractmethod
    def is_rating_model(self, feedback: Feedback) -> bool:
        """Return whether `model` predicts ratings. Any other model takes positive feedback."""

    @abstractmethod
    def train_model(self, data: TrainingData, seed: int) -> Callable[[int], Floats]:
        """Train `model`, and return a function from a row of `data.matrix` to its items' scores."""

    def accept(self, history: History) -> None:
        """Reject a market without ratings if the model predicts them."""
        if history.feedback == "purchases" and self.is_rating_model(history.feedback):
            raise InputError(
                f"model {self.model} predicts ratings, but the history has none; "
                "choose a model of implicit feedback, such as the default"
            )

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of EASE, which has a weight for every pair of purchased items."""
        return {"items.count": BYTES_PER_ITEM_PAIR.get(self.model, 0) * size.items_bought**2}

    def fit(self, history: History, rng: np.random.Generator) -> None:
        # A worker may unpickle this object. Its trial imports PyTorch in time to be seeded.
        self._validate()
        super().fit(history, rng)

    def train(self, history: History, seed: int) -> Predictor:
        if self.is_rating_model(history.feedback):
            matrix = sparse.csr_matrix(history.matrix)
        else:
            # Most of these models count any entry as positive, so it must be at least the mean.
            matrix = build_positive_feedback(history, min_gain=1)
        is_kept = np.isin(
            history.consumers * history.n_items + history.items,
            np.ravel_multi_index(matrix.tocoo().coords, matrix.shape),
        )
        consumer_ids, rows = np.unique(history.consumers[is_kept], return_inverse=True)
        item_ids, columns = np.unique(history.items[is_kept], return_inverse=True)
        matrix = matrix[consumer_ids][:, item_ids]
        data = TrainingData(history.feedback, matrix, rows, columns, history.steps[is_kept])
        score_row = self.train_model(data, seed)
        row_by_consumer = {consumer: row for row, consumer in enumerate(consumer_ids.tolist())}
        n_items = history.n_items

        def compute_scores(consumers: Ints) -> Floats:
            scores = np.full((len(consumers), n_items), np.nan)
            for index, consumer in enumerate(consumers):
                if consumer in row_by_consumer:
                    scores[index, item_ids] = score_row(row_by_consumer[consumer])
            return scores

        return compute_scores

    def _validate(self) -> None:
        """Check the names and types, and then fit the model to a small synthetic history.

        The libraries report a wrong value or a missing dependency only when they train.
        """
        spec = repr((type(self), self.model, self.parameters))
        if spec in _validated_specs:
            return
        if self.model not in self.models:
            raise make_unknown_name_error("or unsupported model", self.model, self.models)
        with isolate_global_state(0), prefix_errors(f"model {self.model}"):
            try:
                self._validate_parameters()
                self.train(_build_trial_history(), seed=0)(np.arange(2))
            except InputError:
                raise
            except ImportError as error:
                raise InputError(f"a package that it needs is not installed: {error}") from error
            except Exception as error:
                raise InputError(
                    f"cannot train with parameters {self.parameters}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        _validated_specs.add(spec)

    def _validate_parameters(self) -> None:
        valid_names = self.list_parameters()
        for name, value in self.parameters.items():
            if name not in valid_names:
                raise make_unknown_name_error("parameter", name, valid_names)
            if not (name in self.string_parameters and isinstance(value, str)):
                validate_value(name, value, float | bool | tuple[float, ...] | None)


def _build_trial_history() -> History:
    rng = np.random.default_rng(0)
    steps, consumers = np.indices((TRIAL_PURCHASES_PER_CONSUMER, TRIAL_SIZE)).reshape(2, -1)
    return History.of(
        consumers,
        rng.integers(TRIAL_SIZE, size=len(consumers)),
        rng.integers(1, 6, size=len(consumers)),
        steps=steps,
        n_consumers=TRIAL_SIZE,
        n_items=TRIAL_SIZE,
    )
