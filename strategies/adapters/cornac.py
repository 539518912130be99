"""The adapter for Cornac."""

from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

import numpy as np

from strategies._utils.arrays import Floats
from strategies._utils.validation import Count, validate_value
from strategies.adapters.named_model import NamedModelAdapter, TrainingData
from strategies.history import Feedback
from strategies.registry import get_keyword_defaults

# The other models need text, images, graphs, bundles or another model, or are broken in Cornac 3.4:
# FM and UPCF segfault, COE loops forever on equal ratings, and OnlineIBPR reads ratings as items.
# fmt: off
RATING_MODELS = {
    "BaselineOnly", "GCMC", "GlobalAvg", "ItemKNN", "MF", "NMF", "PMF", "SVD", "UserKNN",
}
RANKING_MODELS = {
    "BiVAECF", "BPR", "EASE", "GMF", "HPF", "IBPR", "LightGCN", "MLP", "MMMF", "MostPop", "NeuMF",
    "NGCF", "RecVAE", "SANSA", "SKMeans", "VAECF", "WBPR", "WMF",
}
NEXT_ITEM_MODELS = {"BERT4Rec", "FPMC", "GRU4Rec", "SASRec", "SPop", "TransformerRec"}
NEXT_BASKET_MODELS = {"Beacon", "DNNTSP", "GPTop", "TIFUKNN"}
STRING_PARAMETERS = {
    "act_fn", "activation_func", "backbone", "backend", "device", "factorizer_class",
    "gcn_agg_accum", "learner", "likelihood", "loss", "loss_at", "loss_type", "objective",
    "optimizer", "rnn_cell_type", "similarity", "variant", "weighting",
}
# fmt: on
RESERVED_PARAMETERS = {"name", "num_threads", "seed", "trainable", "verbose"}


class Cornac(NamedModelAdapter):
    """A recommender of Cornac, refitted from scratch to each new history.

    Args:
        model: The name of a class in `cornac.models`.
        **parameters: The keywords of its constructor.
    """

    package = "cornac"
    models = RATING_MODELS | RANKING_MODELS | NEXT_ITEM_MODELS | NEXT_BASKET_MODELS
    string_parameters = STRING_PARAMETERS

    def __init__(self, model: str = "BPR", **parameters: Any) -> None:
        if "k" in parameters:  # the kNN models segfault if it is 0
            validate_value("k", parameters["k"], Count)
        super().__init__(model, parameters)

    def list_parameters(self) -> Collection[str]:
        return get_keyword_defaults(self._load_class()).keys() - RESERVED_PARAMETERS

    def is_rating_model(self, feedback: Feedback) -> bool:
        return self.model in RATING_MODELS

    def train_model(self, data: TrainingData, seed: int) -> Callable[[int], Floats]:
        dataset = self._build_dataset(data, seed)
        model = self._create_model(seed)
        if self.model == "GRU4Rec":  # it fails unless sessions of two or more items fill a batch
            session_count = np.count_nonzero(np.bincount(data.consumers) > 1)
            model.batch_size = min(model.batch_size, max(1, int(session_count)))
        model.fit(dataset)

        def score_row(row: int) -> Floats:
            if self.model in NEXT_ITEM_MODELS:
                scores = model.score(row, data.items[dataset.sessions[row]].tolist())
            elif self.model in NEXT_BASKET_MODELS:
                baskets = (dataset.baskets[basket] for basket in dataset.user_basket_data[row])
                scores = model.score(row, [data.items[basket].tolist() for basket in baskets])
            else:
                scores = model.score(row)
            return np.ravel(scores)[: data.matrix.shape[1]]

        return score_row

    def _build_dataset(self, data: TrainingData, seed: int) -> Any:
        from cornac.data import BasketDataset, Dataset, SequentialDataset

        consumer_count, item_count = data.matrix.shape
        if np.diff(data.matrix.indptr).max() == item_count:
            item_count += 1  # Cornac would sample forever for an item that this consumer lacks
        consumer_map = {row: row for row in range(consumer_count)}
        options = {
            "global_uid_map": consumer_map,
            "global_iid_map": {column: column for column in range(item_count)},
            "seed": seed,
        }
        if self.model in NEXT_ITEM_MODELS:  # all the purchases of a consumer form one session
            rows = list(zip(data.consumers, data.consumers, data.items, data.steps, strict=True))
            return SequentialDataset.build(rows, "USIT", global_sid_map=consumer_map, **options)
        if self.model in NEXT_BASKET_MODELS:  # those of one step form a basket
            baskets = data.steps * consumer_count + data.consumers
            rows = list(zip(data.consumers, baskets, data.items, data.steps, strict=True))
            return BasketDataset.build(rows, "UBIT", **options)
        pairs = data.matrix.tocoo()
        return Dataset.build(list(zip(pairs.row, pairs.col, pairs.data, strict=True)), **options)

    def _create_model(self, seed: int) -> Any:
        defaults = get_keyword_defaults(self._load_class())
        fixed_arguments = {"num_threads": 1, "seed": seed, "verbose": False}
        arguments = {name: value for name, value in fixed_arguments.items() if name in defaults}
        for name, value in self.parameters.items():
            # A spec has no syntax for a list, so `layers=32` means one layer.
            is_list = isinstance(defaults[name], list | tuple)
            arguments[name] = np.ravel(value).tolist() if is_list else value
        return self._load_class()(**arguments)

    def _load_class(self) -> Any:
        return getattr(import_module("cornac.models"), self.model)
