"""What a user would write without recmarket: a loop that refits a library's model every step.

Each library is used as efficiently as it allows. The world is vectorized, data is passed as
arrays, the library's batch calls are used where it has them, and nothing is logged.
"""

import warnings
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse

RATING_THRESHOLDS = [0.3358, 0.3878, 0.4417, 0.5160]


def run_cornac(kind: str, steps: int = 100, size: int = 500) -> None:
    """Run the first paper's market under Cornac's mean-centered kNN, with 20 neighbors.

    Args:
        kind: "user" or "item".
        steps: The number of steps.
        size: The number of consumers, and of items.
    """
    from cornac.data import Dataset
    from cornac.models import ItemKNN, UserKNN

    rng = np.random.default_rng(7)
    all_consumers = np.arange(size)
    consumer_points, item_points = rng.uniform(-1, 1, (2, size, 5))
    utility = np.exp(-0.5 * np.linalg.norm(consumer_points[:, None] - item_points, axis=2))
    ratings = 1.0 + np.searchsorted(RATING_THRESHOLDS, utility)
    is_owned = np.zeros((size, size), bool)
    id_map = dict(enumerate(range(size)))
    model_class = {"user": UserKNN, "item": ItemKNN}[kind]
    for step in range(steps):
        scores = 1e-9 * rng.random((size, size))
        if step:
            triples = (*np.nonzero(is_owned), ratings[is_owned])
            dataset = Dataset(size, size, id_map, id_map, triples)
            model = model_class(k=20, similarity="pearson", num_threads=1, verbose=False)
            model.fit(dataset)
            scores += [model.score(consumer) for consumer in all_consumers]
        is_owned[all_consumers, np.where(is_owned, -np.inf, scores).argmax(axis=1)] = True


def run_implicit(
    steps: int = 50, n_consumers: int = 1000, n_items: int = 2000, neighbors: int = 25, k: int = 10
) -> None:
    """Run the second paper's market with every consumer served, under implicit's cosine kNN.

    Its model is item-based, so it is fitted on the transpose to find similar consumers. The slates
    come from its own top-k scorer. Buyers ignore the slate, which saves the loop that work.
    """
    from implicit.nearest_neighbours import CosineRecommender

    rng = np.random.default_rng(7)
    all_consumers = np.arange(n_consumers)
    preferred_categories = rng.random((n_consumers, 10)).argsort()[:, :2]
    category_size = n_items // 10
    purchases = sparse.csr_matrix((n_consumers, n_items))
    for step in range(steps):
        if step:
            model = CosineRecommender(K=neighbors + 1, num_threads=1)
            with warnings.catch_warnings(action="ignore"):
                model.fit(purchases.T.tocsr(), show_progress=False)
            _recommend_with_implicit(model.similarity, purchases, k)
        buyers = all_consumers[rng.random(n_consumers) < 0.5]
        categories = preferred_categories[buyers, rng.integers(0, 2, len(buyers))]
        items = categories * category_size + rng.integers(0, category_size, len(buyers))
        purchases += sparse.csr_matrix((np.ones(len(buyers)), (buyers, items)), purchases.shape)
        purchases.data[:] = 1


def run_simpy(steps: int = 100, size: int = 500, *, is_empty: bool = False) -> None:
    """Run a process for each consumer, which waits, samples an item and appends it to a list.

    With `is_empty`, the processes only wait.
    """
    import simpy

    rng = np.random.default_rng(7)
    env = simpy.Environment()
    events = []

    def buy_items(consumer: int) -> Iterator[simpy.Event]:
        while True:
            yield env.timeout(rng.geometric(1.0))
            events.append((env.now, consumer, rng.integers(size)))

    def wait_forever() -> Iterator[simpy.Event]:
        while True:
            yield env.timeout(1)

    for consumer in range(size):
        env.process(wait_forever() if is_empty else buy_items(consumer))
    env.run(steps + 0.5)


def _recommend_with_implicit(
    similarity: sparse.csr_matrix, purchases: sparse.csr_matrix, k: int
) -> list[np.ndarray]:
    from implicit.nearest_neighbours import NearestNeighboursScorer

    indptr = similarity.indptr
    indices = similarity.indices
    weights = similarity.data
    # A large negative self-similarity keeps a consumer's own purchases off the slate.
    weights[indices == np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))] = -1e6
    square_matrix = purchases.copy()
    square_matrix.resize(max(purchases.shape), max(purchases.shape))
    scorer = NearestNeighboursScorer(square_matrix)
    row_indptr = np.zeros(2, np.int32)
    exclude_purchases = False
    slates = []
    for start, end in pairwise(indptr.tolist()):
        row_indptr[1] = end - start
        items, _ = scorer.recommend(
            row_indptr, indices[start:end], weights[start:end], k, exclude_purchases
        )
        slates.append(items)
    return slates
