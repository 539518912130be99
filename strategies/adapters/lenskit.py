"""The adapter for LensKit."""

import inspect
from collections.abc import Callable, Collection
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from strategies._utils.arrays import Floats
from strategies.adapters.named_model import NamedModelAdapter, TrainingData
from strategies.history import Feedback

# LensKit has no registry of its scorers.
MODULE_BY_MODEL = {
    "ALS": "lenskit.implicit",
    "BPR": "lenskit.implicit",
    "BiasScorer": "lenskit.basic",
    "BiasedMFScorer": "lenskit.als",
    "BiasedSVDScorer": "lenskit.sklearn.svd",
    "EASEScorer": "lenskit.knn",
    "FlexMFExplicitScorer": "lenskit.flexmf",
    "FlexMFImplicitScorer": "lenskit.flexmf",
    "FunkSVDScorer": "lenskit.funksvd",
    "HPFScorer": "lenskit.hpf",
    "ImplicitMFScorer": "lenskit.als",
    "ItemKNNScorer": "lenskit.knn",
    "LightGCNScorer": "lenskit.graphs.lightgcn",
    "NMFScorer": "lenskit.sklearn.nmf",
    "PopScorer": "lenskit.basic",
    "SLIMScorer": "lenskit.knn.slim",
    "UserKNNScorer": "lenskit.knn",
}
# fmt: off
RATING_MODELS = {
    "BiasScorer", "BiasedMFScorer", "BiasedSVDScorer", "FlexMFExplicitScorer", "FunkSVDScorer",
}
STRING_PARAMETERS = {
    "algorithm", "alpha_H", "beta_loss", "feedback", "loss", "negative_strategy", "preset",
    "reg_method", "score", "user_embeddings",
}
# fmt: on
KNN_MODELS = {"ItemKNNScorer", "UserKNNScorer"}  # their `feedback` is "explicit" or "implicit"
# These wrap another library's model, to which they pass any parameter, but not LensKit's seed.
SEED_PARAMETER_BY_MODEL = {"ALS": "random_state", "BPR": "random_state", "HPFScorer": "random_seed"}


class LensKit(NamedModelAdapter):
    """A scorer of LensKit, refitted from scratch to each new history.

    Args:
        model: The name of the scorer's class.
        **parameters: The fields of its configuration. The `feedback` of a kNN scorer defaults to
            "explicit" on ratings, and to "implicit" on purchases.
    """

    package = "lenskit"
    models = MODULE_BY_MODEL.keys()
    string_parameters = STRING_PARAMETERS

    def __init__(self, model: str = "ImplicitMFScorer", **parameters: Any) -> None:
        super().__init__(model, parameters)

    def list_parameters(self) -> Collection[str]:
        if self.model in SEED_PARAMETER_BY_MODEL:  # the wrapped model rejects an unknown name
            return self.parameters.keys() - {SEED_PARAMETER_BY_MODEL[self.model]}
        # Most configurations would ignore an unknown name.
        fields = self._load_class().config_class().model_fields
        aliases = (getattr(field.validation_alias, "choices", []) for field in fields.values())
        return set(fields).union(*aliases)

    def is_rating_model(self, feedback: Feedback) -> bool:
        is_explicit = self._get_arguments(feedback).get("feedback") == "explicit"
        return is_explicit or self.model in RATING_MODELS

    def train_model(self, data: TrainingData, seed: int) -> Callable[[int], Floats]:
        import pandas as pd
        from lenskit.data import ItemList, RecQuery, from_interactions_df
        from lenskit.training import TrainingOptions

        _limit_threads()
        pairs = data.matrix.tocoo()
        frame = pd.DataFrame({"user_id": pairs.row, "item_id": pairs.col, "rating": pairs.data})
        dataset = from_interactions_df(frame)
        arguments = self._get_arguments(data.feedback)
        if self.model in SEED_PARAMETER_BY_MODEL:
            arguments = arguments | {SEED_PARAMETER_BY_MODEL[self.model]: seed}
        scorer = self._load_class()(**arguments)
        # Compiling each new PyTorch model would need a C++ compiler, and take longer than training.
        scorer.train(dataset, TrainingOptions(rng=seed, environment={"LK_TORCH_COMPILE": "0"}))
        items = ItemList(item_ids=np.arange(pairs.shape[1]), vocabulary=dataset.items)
        has_query = "query" in inspect.signature(scorer).parameters

        def score_row(row: int) -> Any:
            if not has_query:
                return scorer(items).scores()
            query = RecQuery(user_id=row, history_items=dataset.user_row(row))
            return scorer(query, items).scores()

        return score_row

    def _load_class(self) -> Any:
        return getattr(import_module(MODULE_BY_MODEL[self.model]), self.model)

    def _get_arguments(self, feedback: Feedback) -> dict[str, Any]:
        if self.model not in KNN_MODELS:
            return self.parameters
        return {"feedback": "explicit" if feedback == "ratings" else "implicit"} | self.parameters


@cache
def _limit_threads() -> None:
    """Give LensKit's thread pool, which a process can configure only once, one thread."""
    from lenskit.parallel import initialize

    initialize(processes=1, threads=1, backend_threads=1)
