"""Vector taste: consumers and items as points in a cube, with ratings (Yamashita et al. 2009)."""

from functools import cache
from typing import Annotated, Literal

import attrs
import numpy as np

from market.model.preferences.base import Preferences
from market.model.random_streams import Draws
from strategies._kernels import jit_cached
from strategies._utils.arrays import Bools, Floats, Ints, is_outer_product
from strategies._utils.errors import InputError, truncate_repr
from strategies._utils.validation import Probability, Range, Weight, config_class
from strategies.memory import MemoryRequirements, RunSize

Distribution = Literal["uniform", "normal", "two-peak"]

BLOCK_SIZE = 512  # items
PAPER_DIMENSIONS = 5
PAPER_DECAY = 0.5
PAPER_CUTS = (0.3358, 0.3878, 0.4417, 0.5160)


@config_class
class VectorTaste:
    """A taste with the utility `exp(-decay * distance)`, which `cuts` quantizes into ratings.

    Attributes:
        dimensions: The number of coordinates of a point.
        decay: The rate at which utility falls with the Euclidean distance.
        preferences: The distribution of the consumers' points. "uniform" spans -1 to 1.
        items: The distribution of the items' points.
        normal_variance: The variance of each coordinate under "normal".
        peak: Under "two-peak", the coordinates have the mean `peak` or `-peak`.
        peak_variance: The variance of each coordinate around its peak.
        peak_share: The share of the points that belong to the upper peak.
        clip: Whether coordinates are clipped to the range from -1 to 1.
        cuts: The ascending utilities that separate the ratings. By default, the quintiles.
        relevant_rating: The lowest rating at which an item is relevant.
        ratings: Whether the site observes ratings. If false, it observes only purchases.
    """

    dimensions: Annotated[int, Range(1, 1000)] = PAPER_DIMENSIONS
    decay: Annotated[float, Range(0.001, 10)] = PAPER_DECAY
    preferences: Distribution = "uniform"
    items: Distribution = "uniform"
    normal_variance: Weight = 0.1
    peak: Annotated[float, Range(0, 1)] = 0.5
    peak_variance: Weight = 0.04
    peak_share: Probability = 0.5
    clip: bool = True
    cuts: tuple[float, ...] | None = None
    relevant_rating: Annotated[int, Range(1)] = 4
    ratings: bool = True

    def __attrs_post_init__(self) -> None:
        if self.cuts is not None and (not self.cuts or np.any(np.diff(self.cuts) <= 0)):
            raise InputError(
                f"cuts must be a list of increasing numbers, not {truncate_repr(list(self.cuts))}"
            )
        max_rating = 1 + len(self.cuts or PAPER_CUTS)
        if self.relevant_rating > max_rating:
            raise InputError(
                f"relevant_rating is {truncate_repr(self.relevant_rating)}, "
                f"but the highest rating is {max_rating}"
            )

    def complete_size(self, size: RunSize) -> RunSize:
        """Return `size` with the fields that depend on the taste."""
        return attrs.evolve(size, dimensions=self.dimensions)

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the bytes of the points, which a run copies at its start and to log the items."""
        return {
            "taste.dimensions or consumers.count": 16 * self.dimensions * size.consumers,
            "taste.dimensions or items.count": 32 * self.dimensions * size.items,
        }

    def draw(self, n_consumers: int, n_items: int, draws: Draws) -> "VectorPreferences":
        """Sample the points of the consumers and of the items."""
        if self.cuts:
            cuts = self.cuts
        elif (self.dimensions, self.decay) == (PAPER_DIMENSIONS, PAPER_DECAY):
            cuts = PAPER_CUTS
        else:
            cuts = estimate_quintiles(self.dimensions, self.decay)
        consumer_points = self._sample_points(n_consumers, self.preferences, draws.of("consumers"))
        return VectorPreferences(
            consumer_points=consumer_points,
            item_points=self._sample_points(n_items, self.items, draws.of("items")),
            decay=self.decay,
            cuts=np.array(cuts),
            relevant_rating=self.relevant_rating,
            rated=self.ratings,
        )

    def _sample_points(self, count: int, distribution: Distribution, draws: Draws) -> Floats:
        rng = draws.generator()
        shape = (count, self.dimensions)
        if distribution == "uniform":
            return rng.uniform(-1, 1, shape)
        if distribution == "normal":
            points = rng.normal(0, np.sqrt(self.normal_variance), shape)
        else:
            is_upper = draws.of("peak").shuffled(count) < round(self.peak_share * count)
            centers = np.where(is_upper, self.peak, -self.peak)[:, None]
            points = rng.normal(centers, np.sqrt(self.peak_variance), shape)
        return points.clip(-1, 1, out=points) if self.clip else points


@attrs.define(eq=False)
class VectorPreferences(Preferences):
    """One run's sample of a `VectorTaste`, whose fields have the same meanings."""

    consumer_points: Floats
    item_points: Floats
    decay: float
    cuts: Floats
    relevant_rating: int
    rated: bool

    thread_safe = True

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        """Return `exp(-decay * distance)` for each pair."""
        shape = np.broadcast(consumers, items).shape
        if is_outer_product(consumers, items) and shape[1] > 1:
            values = _compute_squared_distance_matrix(
                self.consumer_points[consumers[:, 0]], self.item_points, items[0].astype(np.int64)
            )
        else:
            pairs = np.empty((2, *shape), np.int64)
            pairs[0] = consumers
            pairs[1] = items
            values = _compute_paired_squared_distances(
                self.consumer_points, self.item_points, *pairs.reshape(2, -1)
            )
        # In place, because allocating a large matrix costs more than the arithmetic.
        np.sqrt(values, out=values)
        values *= -self.decay
        return np.exp(values, out=values).reshape(shape)

    def relevant(self, consumers: Ints, items: Ints, utility: Floats) -> Bools:
        """Return whether each rating would be at least `relevant_rating`."""
        return utility > (self.cuts[self.relevant_rating - 2] if self.relevant_rating > 1 else -1)

    def rating(self, consumers: Ints, items: Ints, utility: Floats, noise: Floats) -> Floats:
        """Quantize `utility` into ratings from 1. A utility equal to a cut gets the lower one."""
        return np.asarray(np.searchsorted(self.cuts, utility) + 1, float)

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        """Interpolate each consumer's point linearly toward the paired item's."""
        difference = self.item_points[items] - self.consumer_points[consumers]
        self.consumer_points[consumers] += share * difference


@cache
def estimate_quintiles(dimensions: int, decay: float) -> tuple[float, ...]:
    """Estimate, by Monte Carlo, the four quintiles of the utility between uniform points."""
    rng = np.random.default_rng(0)
    squares = np.zeros(400_000 // int(np.sqrt(dimensions)))
    for _ in range(dimensions):
        squares += rng.triangular(-2, 0, 2, len(squares)) ** 2  # the difference of two uniforms
    return tuple(np.quantile(np.exp(-decay * np.sqrt(squares)), [0.2, 0.4, 0.6, 0.8]).tolist())


@jit_cached
def _compute_paired_squared_distances(
    consumer_points: Floats, item_points: Floats, consumers: Ints, items: Ints
) -> Floats:
    squares = np.zeros(len(items))
    for pair, consumer in enumerate(consumers):
        if not (0 <= consumer < len(consumer_points) and -1 <= items[pair] < len(item_points)):
            raise IndexError("utility: a consumer id or an item id is out of range")
        for axis in range(consumer_points.shape[1]):
            squares[pair] += (consumer_points[consumer, axis] - item_points[items[pair], axis]) ** 2
    return squares


@jit_cached
def _compute_squared_distance_matrix(
    row_points: Floats, item_points: Floats, items: Ints
) -> Floats:
    """Return shape `(len(row_points), len(items))`. Each block is transposed to allow SIMD."""
    squares = np.empty((len(row_points), len(items)))
    block = np.empty((item_points.shape[1], BLOCK_SIZE))
    for start in range(0, len(items), BLOCK_SIZE):
        width = min(BLOCK_SIZE, len(items) - start)
        for column in range(width):
            if not -1 <= items[start + column] < len(item_points):
                raise IndexError("utility: an item id is out of range")
            for axis in range(len(block)):
                block[axis, column] = item_points[items[start + column], axis]
        for row in range(len(row_points)):
            sums = squares[row, start : start + width]
            for column in range(width):
                sums[column] = 0.0
            for axis in range(len(block)):
                coordinate = row_points[row, axis]
                item_coordinates = block[axis]
                for column in range(width):
                    sums[column] += (coordinate - item_coordinates[column]) ** 2
    return squares
