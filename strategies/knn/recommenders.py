"""The neighborhood-based strategies: `user-cf`, `item-cf`, `similar` and `blend`."""

from typing import Annotated, Any, ClassVar, Literal, cast

import attrs
import numpy as np
from scipy import sparse

from strategies import registry
from strategies._kernels.sparse_rows import SparseRows, to_coordinates
from strategies._utils.arrays import EMPTY, Floats, Ints
from strategies._utils.validation import Count, Probability, Range, Weight, strategy_class
from strategies.base import Scorer, Scores
from strategies.gains import Target, find_unused_target, should_predict_ratings
from strategies.history import Cursor, History
from strategies.knn.aggregation import ScoreAggregation, aggregate_scores
from strategies.knn.pruning import score_by_heads
from strategies.knn.search import MAX_MATRIX_BYTES, NeighborSearch, is_matrix_faster
from strategies.knn.similarity import SUM_COUNT, NeighborConfig
from strategies.knn.two_hop import TwoHopScorer
from strategies.memory import MemoryRequirements, RunSize, estimate_distinct_count, sum_requirements

NeighborCount = Count | Literal["all"]

DEFAULT_SHRINKAGE = 5.0  # without any, a profile with one shared entry can be the nearest
MIN_TWO_HOP_ITEMS = 3000  # with fewer, the co-occurrence matrix is about as fast as two hops
TWO_HOP_COST = 0.125  # per purchase, in units of one term that `aggregate_scores` adds
MIN_SHORTLIST_ITEMS = 2000  # with fewer, scoring every item is as fast as pruning
MIN_SHORTLIST_CONSUMERS = 16  # for fewer, preparing the bounds costs more than they save
SHORTLIST_ENTRIES_PER_POSITION = 5  # of a slate, including temporary copies
SCALE_TOLERANCE = 1e-9  # scores are rounded to about this, so a smaller deviation counts as 0


@strategy_class
class CollaborativeFilter(Scorer):
    """The parameters and the neighbor search that the collaborative filters share.

    A profile is the ratings or purchases of one consumer, or of one item.

    Attributes:
        neighbors: The number of nearest profiles that contribute to a score, or "all".
        target: What a score estimates from ratings: the "gain" or the "rating". "auto" is the
            gain, unless consumers take whatever they are shown.
        similarity: "pearson" or "cosine". "auto" is Pearson to predict ratings, and else cosine.
        negative: Whether negative similarities contribute. Otherwise they are clipped to 0.
        shrinkage: Multiplies a similarity by `n / (n + shrinkage)`, for `n` shared entries.
        vote: "weighted" weights a neighbor by its similarity. "equal" weights it by 1, or by -1
            if its similarity is negative.
    """

    neighbors: NeighborCount = "all"
    target: Target = "auto"
    similarity: Literal["auto", "pearson", "cosine"] = "auto"
    negative: bool = False
    shrinkage: Weight | Literal["auto"] = "auto"
    vote: Literal["weighted", "equal"] = "weighted"

    _axis: ClassVar[Literal["consumers", "items"]] = "items"  # whose profiles are compared

    _cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _search: NeighborSearch = attrs.field(init=False, repr=False)

    def find_unused_parameters(self, history: History) -> dict[str, str]:
        """Return why each parameter that has no effect on `history` has none."""
        reasons = find_unused_target(self.target, history)
        if self.negative and self._is_cosine_of_purchases(history):
            reasons["negative"] = "a cosine of purchases is never negative"
        return reasons

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the co-occurrence matrix, if `NeighborSearch` will build one."""
        profile_count = getattr(size, self._axis)
        postings = size.item_pairs if self._axis == "items" else size.purchases**2 / size.items
        matrix_bytes = 8 * (SUM_COUNT if size.rated else 1) * profile_count**2
        is_built = matrix_bytes <= MAX_MATRIX_BYTES and is_matrix_faster(profile_count, postings)
        return {f"{self._axis}.count": matrix_bytes} if is_built else {}

    def _is_cosine_of_purchases(self, history: History) -> bool:
        return history.feedback == "purchases" and self.similarity != "pearson"

    def _update_search(self, history: History) -> NeighborSearch:
        """Return the search over the profiles, with all of `history` added."""
        by_consumer = self._axis == "consumers"
        if not self._cursor.follows(history):
            shape = history.n_consumers, history.n_items
            profile_count, column_count = shape if by_consumer else shape[::-1]
            config = self._create_config(history, max_k=profile_count - 1)
            self._search = NeighborSearch(profile_count, column_count, config)
        self._search.update(self._cursor.advance(history), by_consumer=by_consumer)
        return self._search

    def _create_config(self, history: History, max_k: int) -> NeighborConfig:
        """Resolve each parameter that is "auto" or "all" for `history`."""
        has_ratings = history.feedback == "ratings"
        predicts_ratings = should_predict_ratings(self.target, history)
        default_shrinkage = 0.0 if predicts_ratings else DEFAULT_SHRINKAGE
        return NeighborConfig(
            k=max_k if self.neighbors == "all" else min(self.neighbors, max_k),
            use_pearson=self.similarity == "pearson"
            or (self.similarity == "auto" and predicts_ratings),
            has_ratings=has_ratings,
            use_gains=has_ratings and not predicts_ratings,
            allow_negative=self.negative,
            shrinkage=default_shrinkage if self.shrinkage == "auto" else self.shrinkage,
            smoothing=0.0,
            equal_weights=self.vote == "equal",
        )


@strategy_class
class UserCF(CollaborativeFilter):
    """Items that the most similar consumers liked or bought.

    The score of item j for consumer a sums over those of a's neighbors i who have j:

        gain     sum(sim(a, i) * gain[i, j])
        rating   mean(a) + sum(sim(a, i) * (r[i, j] - mean(i))) / sum(|sim(a, i)|)

    The gain of a purchase is 1, and that of a rating is 1 plus its standard score.

    Attributes:
        neighbors: The number of nearest consumers that contribute to a score, or "all".
        target: What a score estimates from ratings: the "gain" or the "rating". "auto" is the
            gain, unless consumers take whatever they are shown.
        similarity: "pearson" or "cosine". "auto" is Pearson to predict ratings, and else cosine.
        negative: Whether negative similarities contribute. Otherwise they are clipped to 0.
        shrinkage: Multiplies a similarity by `n / (n + shrinkage)`, for `n` shared items.
            "auto" is 5, or 0 to predict ratings.
        vote: "weighted" uses sim as above. "equal" replaces it with 1, or -1 if it is negative.
    """

    neighbors: NeighborCount = 30

    _axis = "consumers"

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        search = self._update_search(history)
        ratings = search.profiles.rows
        means = search.profiles.mean
        parts = [
            aggregate_scores(
                search.find_neighbors(consumers[batch], rng),
                ratings,
                history.n_items,
                ScoreAggregation(
                    normalize=should_predict_ratings(self.target, history),
                    is_user_based=True,
                    origin=search.profiles.origin,
                    left_means=means[consumers[batch]],
                    right_means=means,
                ),
            )
            for batch in search.split_batches(consumers)
        ]
        return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")


@strategy_class
class ItemCF(CollaborativeFilter):
    """Items similar to those that the consumer liked or bought.

    The score of item j for consumer a sums over a's items c that have j as a neighbor:

        gain     sum(sim(c, j) * gain[a, c])
        rating   sum(sim(c, j) * r[a, c]) / sum(|sim(c, j)|)

    The gain of a purchase is 1, and that of a rating is 1 plus its standard score.

    Attributes:
        neighbors: The number of nearest items to which each item contributes, or "all".
        target: What a score estimates from ratings: the "gain" or the "rating". "auto" is the
            gain, unless consumers take whatever they are shown.
        similarity: "pearson" or "cosine". "auto" is Pearson to predict ratings, and else cosine.
        negative: Whether negative similarities contribute. Otherwise they are clipped to 0.
        shrinkage: Multiplies a similarity by `n / (n + shrinkage)`, for `n` shared buyers.
            "auto" is 5 for the gains of ratings, and otherwise 0.
        vote: "weighted" uses sim as above. "equal" replaces it with 1, or -1 if it is negative.
        smoothing: Added to both items' numbers of buyers in a cosine of purchases. Without it, two
            items with the same single buyer are as similar as any can be.
    """

    neighbors: NeighborCount = "all"
    smoothing: Weight = 5.0

    _two_hop_scorer: TwoHopScorer | None = attrs.field(init=False, repr=False, default=None)

    def find_unused_parameters(self, history: History) -> dict[str, str]:
        """Return why each parameter that has no effect on `history` has none."""
        reasons = super().find_unused_parameters(history)
        if not self._is_cosine_of_purchases(history):
            reasons["smoothing"] = "it applies only to a cosine of purchases"
        return reasons

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the co-occurrence matrix, and of one step's neighbor lists."""
        matrix = super().memory_needs(size)
        if self._should_use_two_hops(size.consumers, size.items, size.purchases, size.rated):
            return matrix
        # A step caches the neighbors of every item that one of its visitors has.
        visitor_purchases = size.purchases * size.visitors / size.consumers
        list_count = estimate_distinct_count(visitor_purchases, size.items)
        if self.vote == "equal":  # unrelated items are neighbors too
            list_length: float = size.items
        else:
            pairs_per_item = size.item_pairs / max(1, size.items_bought)
            list_length = estimate_distinct_count(pairs_per_item, size.items_bought)
        if self.neighbors != "all":
            list_length = min(list_length, self.neighbors)
        entry_count = list_count * list_length
        if self.neighbors == "all" and not size.rated and size.items >= MIN_SHORTLIST_ITEMS:
            entry_count += size.visitors * SHORTLIST_ENTRIES_PER_POSITION * size.slate
        return {**matrix, "item-cf.neighbors or items.count": 12 * entry_count}

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        search = self._update_search(history)
        if two_hop_scorer := self._get_two_hop_scorer(history):
            return two_hop_scorer.compute_scores(consumers)
        ratings = search.profiles.columns.take(consumers)
        aggregation = ScoreAggregation(
            normalize=should_predict_ratings(self.target, history),
            is_user_based=False,
            origin=search.profiles.origin,
        )
        neighbors = self._find_neighbors(ratings, rng)
        return aggregate_scores(ratings, neighbors, history.n_items, aggregation)

    def _score_shortlists(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> SparseRows | None:
        if (
            len(consumers) < MIN_SHORTLIST_CONSUMERS
            or history.n_items < MIN_SHORTLIST_ITEMS
            or self.neighbors != "all"
            or not self._is_cosine_of_purchases(history)
            # The bounds do not hold if a subclass or a wrapper has replaced `score`.
            or getattr(self.score, "__func__", None) is not ItemCF.score
        ):
            return None
        search = self._update_search(history)
        if two_hop_scorer := self._get_two_hop_scorer(history):
            return two_hop_scorer.score_shortlists(consumers, k)
        purchases = search.profiles.columns.take(consumers)
        return score_by_heads(purchases, self._find_neighbors(purchases, rng), k)

    def _find_neighbors(self, ratings: SparseRows, rng: np.random.Generator) -> SparseRows:
        """Return the neighbors by item, valid for at least the items in `ratings`."""
        rated_items = np.flatnonzero(np.bincount(to_coordinates(ratings)[1]))
        return self._search.find_neighbors_cached(rated_items, rng)

    def _get_two_hop_scorer(self, history: History) -> TwoHopScorer | None:
        """Return the scorer for the current profiles, or None if two hops should not be used."""
        has_ratings = history.feedback == "ratings"
        if not self._should_use_two_hops(
            history.n_consumers, history.n_items, len(history), has_ratings
        ):
            return None
        profiles = self._search.profiles
        if self._two_hop_scorer is None or self._two_hop_scorer.profiles is not profiles:
            self._two_hop_scorer = TwoHopScorer(profiles)
        return self._two_hop_scorer

    def _create_config(self, history: History, max_k: int) -> NeighborConfig:
        config = super()._create_config(history, max_k)
        if self.shrinkage == "auto" and not config.has_ratings:
            # `smoothing` has the same purpose, and does not rule out `TwoHopScorer`.
            config = config._replace(shrinkage=0.0)
        smoothing = self.smoothing if self._is_cosine_of_purchases(history) else 0.0
        return config._replace(smoothing=smoothing)

    def _should_use_two_hops(
        self, n_consumers: int, n_items: int, n_purchases: float, has_ratings: bool
    ) -> bool:
        """Return whether `TwoHopScorer` applies, and is faster if purchases are uniform."""
        is_plain_sum = self.neighbors == "all" and self.vote == "weighted"
        is_plain_cosine = self.similarity != "pearson" and self.shrinkage in ("auto", 0)
        if has_ratings or not (is_plain_sum and is_plain_cosine):
            return False
        profile_size = n_purchases / n_consumers
        term_count = profile_size * min(n_items, profile_size * n_purchases / n_items)
        two_hop_cost = TWO_HOP_COST * (n_purchases + 8 * n_items)
        return n_items >= MIN_TWO_HOP_ITEMS and term_count >= two_hop_cost


@strategy_class
class Similar(CollaborativeFilter):
    """Items bought with the page's item or the cart's items, or else with the last purchase.

    The score of item j is the sum of sim(c, j) over those items c, by default the cosine of their
    buyers.

    Attributes:
        neighbors: The number of items nearest to c that get a score, or "all".
        target: What a score estimates from ratings: the "gain" or the "rating". "auto" is the
            gain, unless consumers take whatever they are shown.
        similarity: "pearson" or "cosine". "auto" is Pearson to predict ratings, and else cosine.
        negative: Whether items at a negative similarity get a score.
        shrinkage: Multiplies a similarity by `n / (n + shrinkage)`, for `n` shared buyers.
        vote: "weighted" uses sim as above. "equal" replaces it with 1, or -1 if it is negative.
    """

    neighbors: NeighborCount = 100
    similarity: Literal["auto", "pearson", "cosine"] = "cosine"
    shrinkage: Weight | Literal["auto"] = 2.0

    _last_item_cursor: Cursor = attrs.field(init=False, repr=False, factory=Cursor)
    _last_items: Ints = attrs.field(init=False, repr=False)  # by consumer

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        if not self._last_item_cursor.follows(history):
            self._last_items = np.full(history.n_consumers, EMPTY)
        new = self._last_item_cursor.advance(history)
        self._last_items[new.consumers] = new.items

        context = history.eligibility.get_context(consumers)
        last_items = np.where((context == EMPTY).all(axis=1), self._last_items[consumers], EMPTY)
        context = np.column_stack([context, last_items])
        has_context = context != EMPTY
        search = self._update_search(history)
        neighbors = search.find_neighbors_cached(np.unique(context[has_context]), rng)
        queries = SparseRows.allocate(has_context.sum(axis=1))
        queries.ids[:] = context[has_context]
        queries.values[:] = 1
        aggregation = ScoreAggregation(normalize=False, is_user_based=False)
        return aggregate_scores(queries, neighbors, history.n_items, aggregation)


@strategy_class
class Blend(Scorer):
    """A weighted sum of user-CF and item-CF: the continuous alternative to a switch.

    Each filter's scores are standardized per consumer, and a missing score counts as 0. For a
    consumer with n ratings or purchases, the score is

        w * user-cf + (1 - w) * item-cf, where w = weight * min(1, n / ramp)

    Attributes:
        weight: The final weight of user-CF.
        ramp: The n at which user-CF reaches `weight`. With 0, it has that weight from the start.
        neighbors: The number of neighbors of user-CF, or "all". "auto" is user-CF's default.
    """

    weight: Probability = 0.5
    ramp: Annotated[int, Range(0, 10**9)] = 0
    neighbors: NeighborCount | Literal["auto"] = "auto"

    component_names = ("user-cf", "item-cf")

    _user_cf: UserCF = attrs.field(init=False, repr=False)
    _item_cf: ItemCF = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        overrides = {} if self.neighbors == "auto" else {"neighbors": self.neighbors}
        self._user_cf = cast(UserCF, registry.create_component("user-cf", **overrides))
        self._item_cf = cast(ItemCF, registry.create_component("item-cf"))

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of both filters."""
        return sum_requirements(self._user_cf.memory_needs(size), self._item_cf.memory_needs(size))

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Scores:
        user_cf_weights = np.full(len(consumers), self.weight)
        if self.ramp:
            counts = np.bincount(history.consumers, minlength=history.n_consumers)[consumers]
            user_cf_weights *= np.minimum(1, counts / self.ramp)
        components = (self._user_cf, user_cf_weights), (self._item_cf, 1 - user_cf_weights)
        parts = [
            _standardize_scores(
                scorer.score(history, consumers, rng),
                weights,
                # Sums of gains are not centered, so that a low score still exceeds a missing one.
                center=should_predict_ratings(scorer.target, history),
            )
            for scorer, weights in components
        ]
        # Sparse addition would drop a sum of 0, which is a valid score.
        values, rows, items = map(np.concatenate, zip(*parts, strict=True))
        return sparse.csr_array((values, (rows, items)), (len(consumers), history.n_items))


def _standardize_scores(scores: Any, weights: Floats, *, center: bool) -> tuple[Floats, Ints, Ints]:
    """Scale each row of `scores` to a root mean square of `weights[row]`.

    Returns:
        The value, row and item of each entry, except in rows whose weight is 0.
    """
    if isinstance(scores, np.ndarray):
        coordinates = np.nonzero(~np.isnan(scores))
        scores = sparse.coo_array((scores[coordinates], coordinates), scores.shape)
    entries = scores.tocoo()
    has_weight = weights[entries.row] > 0
    values = entries.data[has_weight]
    rows = entries.row[has_weight]
    items = entries.col[has_weight]
    counts = np.maximum(1, np.bincount(rows))
    if center:
        values = values - (np.bincount(rows, values) / counts)[rows]
    scale = np.sqrt(np.bincount(rows, values**2) / counts)
    scale = np.where(scale > SCALE_TOLERANCE, scale, np.inf)
    return values * weights[rows] / scale[rows], rows, items
