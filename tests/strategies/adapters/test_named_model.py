"""The strategies `cornac` and `lenskit` in a run, and the input that they reject."""

import sys

import numpy as np
import pytest
from joblib.externals.loky import ProcessPoolExecutor

import market
from strategies import History, InputError, create
from strategies.testing import check_strategy
from tests.strategies.two_clusters import ALL_CONSUMERS, make_two_cluster_history
from tests.support import assert_same_events, load_small_scenario, make_rng

pytestmark = pytest.mark.slow

# IBPR has no seed, so it uses PyTorch's global generator. It also prints, and samples negatives.
IBPR = "cornac,model=IBPR,k=2,max_iter=2"


@pytest.mark.parametrize(
    "spec",
    [
        "cornac",
        IBPR,
        "cornac,model=MF",
        "cornac,model=GRU4Rec,layers=4,n_epochs=1,n_sample=4",
        "cornac,model=TIFUKNN",
        "lenskit,embedding_size=2,epochs=1",
    ],
)
def test_strategy_passes_all_checks(spec):
    check_strategy(spec, examples=10)


@pytest.mark.parametrize("has_ratings", [True, False])
@pytest.mark.parametrize(
    "spec", ["cornac,model=EASE", "lenskit,embedding_size=2", "lenskit,model=UserKNNScorer"]
)
def test_strategy_recovers_two_clusters(spec, has_ratings):
    history = make_two_cluster_history(has_ratings)
    slates = create(spec).recommend(history, ALL_CONSUMERS, 1, make_rng())
    assert (slates != -1).all()
    assert (slates[:, 0] % 2 == ALL_CONSUMERS % 2).mean() >= 0.9


def test_consumer_with_every_purchased_item_does_not_stall_negative_sampling():
    history = History.of([0, 0], [1, 3], n_consumers=1, n_items=4)
    scores = create(IBPR).score(history, np.array([0]), make_rng())
    assert np.isfinite(scores).tolist() == [[False, True, False, True]]


@pytest.mark.parametrize("spec", [IBPR, "cornac,model=VAECF,n_epochs=1", "lenskit"])
def test_fork_reproduces_events_silently(spec, capfd):
    scenario = load_small_scenario()
    spec += ",refresh=3"  # so that the fork scores with the model that its parent trained
    parent = market.Simulation(scenario, spec, seed=1)
    parent.run(until=4)
    assert_same_events(parent.fork().run(), market.run(scenario, spec, seed=1))
    assert capfd.readouterr() == ("", "")


def test_worker_process_gives_same_scores():
    history = make_two_cluster_history()
    with ProcessPoolExecutor(1) as executor:
        for spec in IBPR, "lenskit":  # the worker unpickles the first before it imports PyTorch
            strategy = create(spec)
            retrained = executor.submit(strategy.score, history, ALL_CONSUMERS, make_rng()).result()
            expected = strategy.score(history, ALL_CONSUMERS, make_rng())
            pretrained = executor.submit(strategy.predict, history, ALL_CONSUMERS).result()
            np.testing.assert_array_equal(retrained, expected)
            np.testing.assert_array_equal(pretrained, expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cornac,model=BRP", "unsupported model 'BRP'; did you mean 'BPR'"),
        ("cornac,model=Recommender", "unsupported model 'Recommender'"),
        ("cornac,model=VBPR", "unsupported model 'VBPR'"),
        ("lenskit,model=Pipeline", "unsupported model 'Pipeline'"),
        ("cornac,max_iters=3", "unknown parameter 'max_iters'; did you mean 'max_iter'"),
        ("lenskit,epoch=3", "unknown parameter 'epoch'; did you mean 'epochs'"),
        ("lenskit,model=ALS,factor=3", "unexpected keyword argument 'factor'"),
        ("lenskit,model=ALS,random_state=3", "unknown parameter 'random_state'"),
        ("cornac,seed=3", "unknown parameter 'seed'"),
        ("cornac,use_bias=no", "use_bias must be a number or true or false.*, got 'no'"),
        ("cornac,model=ItemKNN,k=0", "k must be an integer from 1"),
        ("cornac,model=VAECF,act_fn=step", "cannot train with parameters {'act_fn': 'step'}"),
        ("lenskit,epochs=0", "cannot train with parameters {'epochs': 0}"),
        ("cornac,model=MF", "model MF predicts ratings, but the history has none"),
        ("lenskit,model=UserKNNScorer,feedback=explicit", "predicts ratings"),
    ],
)
def test_invalid_spec_is_rejected_before_first_step(spec, message):
    scenario = load_small_scenario("storefront")
    with pytest.raises(InputError, match=message):
        market.Simulation(scenario, f"random+{spec}@3")


def test_missing_dependency_of_model_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(InputError, match=r"model WMF: .* is not installed: .*tensorflow"):
        create("cornac,model=WMF")


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("cornac", {"model": "DIGER", "initializer": "weights.pt"}, "unsupported model"),
        ("cornac", {"model": "HypAR", "out_path": "output"}, "unsupported model"),
        ("lenskit", {"model": "plugin.py:Model"}, "unsupported model"),
        ("cornac", {"model": "EASE", "B": "weights.npy"}, "B must be a number"),
        ("cornac", {"model": "EASE", "B": ["weights.npy"]}, "B must be a number"),
        ("lenskit", {"model": "HPFScorer", "save_folder": "output"}, "save_folder must be"),
    ],
)
def test_scenario_cannot_name_code_or_path(name, parameters, message):
    overrides = {f"strategies__{name}__{key}": value for key, value in parameters.items()}
    with pytest.raises(InputError, match=message):
        market.Simulation(load_small_scenario(**overrides), name)


@pytest.mark.parametrize("spec", ["cornac,model=EASE", "lenskit,model=EASEScorer"])
def test_ease_is_rejected_if_its_matrix_exceeds_memory(spec):
    scenario = load_small_scenario(consumers__count=300_000, items__count=300_000)
    with pytest.raises(InputError, match=r"items\.count"):
        market.Simulation(scenario, spec)
