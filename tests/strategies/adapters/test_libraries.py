"""The scores of `cornac` and `lenskit` equal those of the library called directly."""

from importlib import import_module

import numpy as np
import polars as pl
import pytest

from strategies import History, create
from tests.support import make_rng

pytestmark = pytest.mark.slow

SEED = int(make_rng().integers(2**31))  # the one that an adapter samples from `make_rng()`
SHAPE = 24, 30
# Only even ids have purchases, and some pairs are repeated.
PURCHASES = pl.DataFrame(
    {
        "user_id": 2 * make_rng(1).integers(12, size=150),
        "item_id": 2 * make_rng(2).integers(15, size=150),
        "rating": make_rng(3).integers(1, 6, size=150).astype(float),
        "step": np.arange(150) // 30,
    }
)
PAIR = ["user_id", "item_id"]
RATINGS = PURCHASES.group_by(PAIR).agg(pl.col("rating").last()).sort(PAIR)
GAIN = 1 + (pl.col("rating") - pl.col("rating").mean()) / pl.col("rating").std(ddof=0)
TRAINING_ROWS = {
    "ratings": RATINGS,
    "gains": RATINGS.with_columns(rating=GAIN.round(9)).filter(pl.col("rating") >= 1),
    "counts": PURCHASES.group_by(PAIR).agg(rating=pl.len().cast(float)).sort(PAIR),
}


def compute_adapter_scores(package, model, parameters, values):
    consumers, items, ratings, steps = PURCHASES
    ratings = None if values == "counts" else ratings
    history = History.of(
        consumers, items, ratings, steps=steps, n_consumers=SHAPE[0], n_items=SHAPE[1]
    )
    adapter = create(package, model=model, **parameters)
    return adapter.score(history, np.arange(SHAPE[0]), make_rng())


def make_id_maps(rows):
    """Make Cornac index the ids in ascending order, on which its random samples depend."""
    consumer_map, item_map = (
        {value: index for index, value in enumerate(rows[column].unique().sort())}
        for column in PAIR
    )
    return {"global_uid_map": consumer_map, "global_iid_map": item_map}


@pytest.mark.parametrize(
    ("model", "parameters", "values"),
    [
        ("BPR", {"k": 4, "max_iter": 20}, "counts"),
        ("BPR", {"k": 4, "max_iter": 20}, "gains"),
        ("EASE", {"lamb": 2.5}, "counts"),
        ("MF", {"k": 3}, "ratings"),
        ("UserKNN", {"k": 5, "weighting": "idf"}, "ratings"),
        ("VAECF", {"n_epochs": 3, "autoencoder_structure": [6, 4]}, "gains"),
        ("GMF", {"num_epochs": 2, "backend": "pytorch"}, "counts"),
    ],
)
def test_cornac_scores_match_library(model, parameters, values):
    from cornac import data, models

    rows = TRAINING_ROWS[values]
    dataset = data.Dataset.build(rows.rows(), seed=SEED, **make_id_maps(rows))
    recommender = getattr(models, model)(seed=SEED, **parameters).fit(dataset)
    expected = np.full(SHAPE, np.nan)
    for consumer, index in dataset.uid_map.items():
        expected[consumer, dataset.item_ids] = recommender.score(index)
    actual = compute_adapter_scores("cornac", model, parameters, values)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "parameters", "values"),
    [
        ("FPMC", {"n_epochs": 2, "n_sample": 8}, "gains"),
        ("GRU4Rec", {"n_epochs": 2, "n_sample": 8, "batch_size": 4, "layers": [8]}, "counts"),
        ("SASRec", {"n_epochs": 2, "n_sample": 8, "embedding_dim": 8, "max_len": 4}, "counts"),
    ],
)
def test_cornac_next_item_scores_match_library(model, parameters, values):
    from cornac import data, models

    rows = PURCHASES.join(TRAINING_ROWS[values], on=PAIR, how="semi", maintain_order="left")
    id_maps = make_id_maps(rows)
    dataset = data.SequentialDataset.build(
        [(consumer, consumer, item, step) for consumer, item, _, step in rows.rows()],
        "USIT",
        global_sid_map=id_maps["global_uid_map"],
        seed=SEED,
        **id_maps,
    )
    recommender = getattr(models, model)(seed=SEED, **parameters).fit(dataset)
    expected = np.full(SHAPE, np.nan)
    for consumer, index in dataset.uid_map.items():
        items = [dataset.iid_map[item] for item in rows.filter(user_id=consumer)["item_id"]]
        expected[consumer, dataset.item_ids] = recommender.score(index, history_items=items)
    actual = compute_adapter_scores("cornac", model, parameters, values)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_cornac_next_basket_scores_match_library():
    from cornac import data, models

    rows = [(consumer, (consumer, step), item) for consumer, item, _, step in PURCHASES.rows()]
    dataset = data.BasketDataset.from_ubi(rows)
    recommender = models.TIFUKNN(n_neighbors=3).fit(dataset)
    expected = np.full(SHAPE, np.nan)
    for [index], _, [baskets] in dataset.ubi_iter():
        expected[dataset.user_ids[index], dataset.item_ids] = recommender.score(index, baskets)
    actual = compute_adapter_scores("cornac", "TIFUKNN", {"n_neighbors": 3}, "counts")
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("path", "parameters", "values"),
    [
        ("als.ImplicitMFScorer", {"embedding_size": 4}, "gains"),
        ("als.ImplicitMFScorer", {"features": 4, "use_ratings": True}, "counts"),
        ("als.BiasedMFScorer", {"embedding_size": 4}, "ratings"),
        ("basic.BiasScorer", {"damping": 2}, "ratings"),
        ("basic.PopScorer", {"score": "count"}, "counts"),
        ("flexmf.FlexMFImplicitScorer", {"preset": "bpr", "epochs": 2}, "counts"),
        ("funksvd.FunkSVDScorer", {"epochs": 2}, "ratings"),
        ("implicit.BPR", {"factors": 4}, "counts"),
        ("knn.EASEScorer", {}, "gains"),
        ("knn.ItemKNNScorer", {"max_nbrs": 3}, "ratings"),
        ("knn.UserKNNScorer", {"feedback": "implicit"}, "gains"),
        ("knn.slim.SLIMScorer", {}, "counts"),
    ],
)
def test_lenskit_scores_match_library_pipeline(path, parameters, values):
    import lenskit
    from lenskit.training import TrainingOptions

    module, _, model = path.rpartition(".")
    actual = compute_adapter_scores("lenskit", model, parameters, values)

    seed_argument = {"random_state": SEED} if module == "implicit" else {}
    scorer = getattr(import_module(f"lenskit.{module}"), model)(**parameters, **seed_argument)
    dataset = lenskit.data.from_interactions_df(TRAINING_ROWS[values].to_pandas())
    scorer.train(dataset, TrainingOptions(rng=SEED, environment={"LK_TORCH_COMPILE": "0"}))
    pipeline = lenskit.topn_pipeline(scorer)
    pipeline.node("history-lookup").component.train(dataset)
    items = lenskit.data.ItemList(item_ids=dataset.items.ids())
    expected = np.full(SHAPE, np.nan)
    for consumer in dataset.users.ids().tolist():
        expected[consumer, items.ids()] = lenskit.score(pipeline, consumer, items).scores()
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
