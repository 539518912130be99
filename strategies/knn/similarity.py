"""Similarities between profiles, which are the ratings of one consumer or of one item.

Every similarity is a function of a few sums over the columns that two profiles share.
`CooccurrenceMatrix` stores those sums for all pairs and updates them incrementally.
`InvertedIndexSearch` accumulates them for each query, and stores nothing per pair.
"""

from typing import Any, NamedTuple

import numpy as np

from strategies._kernels import jit_cached, jit_inline
from strategies._kernels.primitives import prefetch
from strategies._kernels.sparse_rows import (
    ADDED,
    CHANGED,
    AppendableSparseRows,
    Ids,
    SparseRows,
    get_row_ids,
    get_row_values,
    sum_column_weights,
)
from strategies._utils.arrays import Floats, Ints
from strategies.gains import RunningMoments
from strategies.history import History

# Indices of the sums over shared columns. x is the query profile's rating, and y is the other's.
SUM_COUNT = 6
OVERLAP, SUM_XY, SUM_X, SUM_Y, SUM_XX, SUM_YY = range(SUM_COUNT)
VARIANCE_TOLERANCE = 1e-13  # relative to the sum of squares; a smaller variance is rounding error
FIXED_POINT_SCALE = 2.0**30
PREFETCH_DISTANCE = 4  # in posting lists


class NeighborConfig(NamedTuple):
    """The parameters of a neighbor search, in a form that kernels can read.

    Attributes:
        k: The maximum number of neighbors of a profile.
        use_pearson: Use the Pearson correlation instead of the cosine.
        has_ratings: The feedback is ratings, not purchases.
        use_gains: Measure ratings from the one whose gain is 0, instead of from 0.
        allow_negative: Keep negative similarities instead of clipping them to 0.
        shrinkage: Similarities are multiplied by `overlap / (overlap + shrinkage)`.
        smoothing: Added to each squared norm. It must be 0 except for a cosine of purchases.
        equal_weights: Weight each neighbor by 1, or by -1 if its similarity is negative.
    """

    k: int
    use_pearson: bool
    has_ratings: bool
    use_gains: bool
    allow_negative: bool
    shrinkage: float
    smoothing: float
    equal_weights: bool

    @property
    def sum_count(self) -> int:
        """The number of sums per pair of profiles. On purchases, all sums equal the overlap."""
        return SUM_COUNT if self.has_ratings else 1


class ProfileMatrix(NamedTuple):
    """The profiles, in a form that kernels can read.

    Attributes:
        rows: One row for each profile.
        columns: The transpose, or inverted index: each column's posting list of profiles.
        mean: Shape `(n_profiles,)`. The mean of each profile's ratings.
        norm: Shape `(n_profiles,)`. Their Euclidean distance from `origin`, with any smoothing.
        origin: The rating that a cosine treats like a missing one.
    """

    rows: SparseRows
    columns: SparseRows
    mean: Floats
    norm: Floats
    origin: float

    def count_postings(self, rows: Ints) -> Ints:
        """Return, for each profile in `rows`, the total length of its columns' posting lists."""
        return sum_column_weights(self.rows.take(rows), self.columns.size)


class ProfileStore:
    """The mutable storage behind a `ProfileMatrix`.

    Attributes:
        entry_count: The number of distinct (consumer, item) pairs stored.
    """

    def __init__(self, profile_count: int, column_count: int, config: NeighborConfig) -> None:
        self._moments = RunningMoments() if config.use_gains else None
        self._smoothing = config.smoothing
        self._rows = AppendableSparseRows(profile_count)
        self._columns = AppendableSparseRows(column_count)
        self._mean = np.zeros(profile_count)
        self._norm = np.zeros(profile_count)
        self.entry_count = 0

    @property
    def matrix(self) -> ProfileMatrix:
        """A view of the profiles, valid until the next `update`."""
        rows = self._rows.rows
        origin = 0.0
        norm = self._norm
        if self._moments and self._moments.count:
            # The origin moves with every update, so the stored sums stay relative to 0.
            origin = self._moments.zero_gain_rating
            squares = norm**2 - origin * rows.size * (2 * self._mean - origin)
            norm = np.sqrt(np.where(squares > VARIANCE_TOLERANCE * norm**2, squares, 0))
        elif self._smoothing:
            norm = np.sqrt(rows.size + self._smoothing)
        return ProfileMatrix(rows, self._columns.rows, self._mean, norm, origin)

    def update(self, new: History, *, by_consumer: bool) -> bool:
        """Insert the entries of `new`, and return whether any of them changed a stored rating.

        Args:
            by_consumer: The profiles are consumers, not items.
        """
        if self._moments:
            self._moments.update(new.ratings)
        consumer_rows = self._rows if by_consumer else self._columns
        item_rows = self._columns if by_consumer else self._rows
        # Search for an existing rating in the consumer's row, which is shorter than the item's.
        status = consumer_rows.insert(new.consumers, new.items, new.ratings, replace=True)
        added = status == ADDED
        item_rows.insert(new.items[added], new.consumers[added], new.ratings[added])
        self.entry_count += int(added.sum())
        changed = status == CHANGED
        if changed.any():
            item_rows.insert(
                new.items[changed], new.consumers[changed], new.ratings[changed], replace=True
            )
        updated_rows = np.array(new.consumers if by_consumer else new.items)
        _update_statistics(self._rows.rows, updated_rows, self._mean, self._norm)
        return bool(changed.any())


class CooccurrenceMatrix:
    """The sums for all pairs of profiles. A row is updated lazily, when it is read."""

    def __init__(self, profile_count: int, config: NeighborConfig) -> None:
        self._config = config
        self._sums = np.zeros((profile_count, config.sum_count, profile_count))
        # For each entry of each profile, how many postings of its column the sums include.
        self._cursors = AppendableSparseRows(profile_count)

    def add_cursors(self, profiles: ProfileMatrix) -> None:
        """Add a cursor for each new entry of `profiles`. Call this whenever they have grown."""
        growth = profiles.rows.size - self._cursors.rows.size
        rows = np.repeat(np.arange(len(growth)), growth)
        self._cursors.insert(rows, rows, np.zeros(len(rows)))

    def compute_similarities(self, profiles: ProfileMatrix, rows: Ints) -> SparseRows:
        """Return dense rows of similarities to every profile, with 0 for the profile itself."""
        similarities = np.empty((len(rows), len(self._sums)))
        _read_cooccurrences(
            profiles, self._config, rows, self._cursors.rows, self._sums, similarities
        )
        return SparseRows.from_dense(similarities)


class InvertedIndexSearch:
    """Accumulates a profile's sums by scanning its columns' posting lists. Not thread-safe."""

    def __init__(self, profile_count: int, config: NeighborConfig) -> None:
        self._config = config
        self._slots = np.zeros(profile_count, np.uint32)

    def compute_similarities(self, profiles: ProfileMatrix, rows: Ints) -> SparseRows:
        """Return, for each profile in `rows`, its nonzero similarities to other profiles."""
        max_candidates = np.minimum(profiles.count_postings(rows), len(self._slots))
        similarities = SparseRows.create_empty(len(rows), max_candidates.sum() + 1)
        buffer = np.zeros((2 + self._config.sum_count, max_candidates.max(initial=0)))
        used = _scan_inverted_index(profiles, self._config, rows, self._slots, buffer, similarities)
        return similarities.truncate_storage(used)


@jit_inline
def round_fixed_point(value: float) -> float:
    """Round to about nine decimals, so that mathematically equal values tie and zeros are exact."""
    return np.rint(value * FIXED_POINT_SCALE) * (1 / FIXED_POINT_SCALE)  # type: ignore[no-any-return]


@jit_inline
def convert_sums_to_similarities(
    config: NeighborConfig,
    matrix: ProfileMatrix,
    row: int,
    means: Floats,
    norms: Floats,
    sums: Floats,
    out: Floats,
) -> None:
    """Write the similarity of profile `row` to each of `n` candidates, or 0 if they do not overlap.

    Args:
        means: Shape `(n,)`. The candidates' mean ratings.
        norms: Shape `(n,)`. The candidates' norms.
        sums: Shape `(config.sum_count, n)`. The sums over the columns shared with `row`.
        out: Shape `(n,)`. Receives the similarities.
    """
    overlap = sums[OVERLAP]
    mean = matrix.mean[row]
    norm = matrix.norm[row]
    if config.use_pearson and config.has_ratings:
        # Deviations are from whole-profile means, but the sums run over shared columns only.
        xy = sums[SUM_XY]
        x = sums[SUM_X]
        y = sums[SUM_Y]
        xx = sums[SUM_XX]
        yy = sums[SUM_YY]
        for i in range(len(out)):
            centered_x = x[i] - overlap[i] * mean
            centered_y = y[i] - overlap[i] * means[i]
            variance_x = xx[i] - mean * (x[i] + centered_x)
            variance_y = yy[i] - means[i] * (y[i] + centered_y)
            value = (xy[i] - mean * y[i] - means[i] * centered_x) / np.sqrt(variance_x * variance_y)
            x_varies = variance_x > VARIANCE_TOLERANCE * xx[i]
            y_varies = variance_y > VARIANCE_TOLERANCE * yy[i]
            out[i] = value if x_varies & y_varies else 0.0
    elif config.use_pearson:
        # Purchases are all 1 in the shared columns, so correlate the whole binary vectors.
        size = matrix.rows.size[row]
        width = len(matrix.columns.size)
        for i in range(len(out)):
            candidate_size = np.rint(norms[i] * norms[i])
            variance_product = candidate_size * (width - candidate_size) * size * (width - size)
            value = (width * overlap[i] - size * candidate_size) / np.sqrt(variance_product)
            out[i] = value if (variance_product > 0) & (overlap[i] > 0) else 0.0
    elif config.has_ratings:
        xy = sums[SUM_XY]
        x = sums[SUM_X]
        y = sums[SUM_Y]
        origin = matrix.origin
        for i in range(len(out)):
            product = xy[i] - origin * (x[i] + y[i] - overlap[i] * origin)
            out[i] = product / (norm * norms[i]) if norm * norms[i] > 0 else 0.0
    else:
        for i in range(len(out)):
            out[i] = overlap[i] / (norm * norms[i]) if norm * norms[i] > 0 else 0.0
    if config.shrinkage > 0:
        for i in range(len(out)):
            out[i] *= overlap[i] / (overlap[i] + config.shrinkage)
    lower_bound = -1.0 if config.allow_negative else 0.0
    for i in range(len(out)):
        out[i] = min(1.0, max(lower_bound, round_fixed_point(out[i])))


@jit_inline
def _accumulate_sums(sums: Floats, candidate: Any, x: float, y: float) -> None:
    """Add one shared column, with the ratings `x` and `y`, to the sums of `candidate`."""
    sums[OVERLAP, candidate] += 1
    if len(sums) > 1:
        sums[SUM_XY, candidate] += x * y
        sums[SUM_X, candidate] += x
        sums[SUM_Y, candidate] += y
        sums[SUM_XX, candidate] += x * x
        sums[SUM_YY, candidate] += y * y


@jit_cached
def _update_statistics(rows: SparseRows, updated_rows: Ints, mean: Floats, norm: Floats) -> None:
    # NaN marks a stale row, so that one that is listed several times is computed once.
    for row in updated_rows:
        norm[row] = np.nan
    for row in updated_rows:
        if np.isnan(norm[row]):
            total = sum_of_squares = 0.0
            for value in get_row_values(rows, row):
                total += value
                sum_of_squares += value * value
            mean[row] = total / rows.size[row]
            norm[row] = np.sqrt(sum_of_squares)


@jit_cached
def _read_cooccurrences(
    profiles: ProfileMatrix,
    config: NeighborConfig,
    rows: Ints,
    cursors: SparseRows,
    all_sums: Floats,
    out: Floats,
) -> None:
    """Add the unread postings to the sums of each of `rows`, and write its similarities."""
    start, size, posting_ids, posting_ratings = profiles.columns
    for index, row in enumerate(rows):
        sums = all_sums[row]
        ratings = get_row_values(profiles.rows, row)
        row_cursors = get_row_values(cursors, row)
        # A sequential pass loads the sums into the CPU cache several times faster than the
        # random accesses below would.
        for sum_index in range(len(sums)):
            for candidate in range(len(all_sums)):
                sums[sum_index, candidate] += 0.0
        for entry, column in enumerate(get_row_ids(profiles.rows, row)):
            rating = ratings[entry]
            first_unread = start[column] + np.int64(row_cursors[entry])
            end = start[column] + size[column]
            for posting in range(np.uint64(first_unread), np.uint64(end)):
                _accumulate_sums(sums, posting_ids[posting], rating, posting_ratings[posting])
            row_cursors[entry] = size[column]
        convert_sums_to_similarities(
            config, profiles, row, profiles.mean, profiles.norm, sums, out[index]
        )
        out[index, row] = 0.0


@jit_cached
def _scan_inverted_index(
    profiles: ProfileMatrix,
    config: NeighborConfig,
    rows: Ints,
    slots: Ids,
    buffer: Floats,
    out: SparseRows,
) -> int:
    """Write the nonzero similarities of each of `rows` to `out`, and return their total count.

    Candidates get consecutive accumulators in `buffer`, in order of first occurrence. `slots` maps
    a profile to its accumulator, counting from 1, or to 0 if it has none. Counters advance by
    booleans to avoid branches.
    """
    means = buffer[0]
    norms = buffer[1]
    sums = buffer[2:]
    columns = profiles.columns
    used = 0
    for index, row in enumerate(rows):
        candidates = out.ids[used:]
        similarities = out.values[used:]
        slot_count = np.uint64(0)
        row_columns = get_row_ids(profiles.rows, row)
        ratings = get_row_values(profiles.rows, row)
        for entry, column in enumerate(row_columns):
            # In a large market, each of these would otherwise be a cache miss.
            far_column = row_columns[min(entry + 2 * PREFETCH_DISTANCE, len(row_columns) - 1)]
            near_column = row_columns[min(entry + PREFETCH_DISTANCE, len(row_columns) - 1)]
            prefetch(columns.start, far_column)
            prefetch(columns.size, far_column)
            prefetch(columns.ids, columns.start[near_column])
            start = np.uint64(columns.start[column])
            rating = ratings[entry]
            for posting in range(start, start + np.uint64(columns.size[column])):
                candidate = columns.ids[posting]
                is_new = slots[candidate] == 0
                candidates[slot_count] = candidate
                slot_count += np.uint64(is_new)
                slot = slots[candidate] = slot_count if is_new else np.uint64(slots[candidate])
                _accumulate_sums(sums, slot - np.uint64(1), rating, columns.values[posting])

        count = np.int64(slot_count)
        for i in range(count):
            candidate = candidates[i]
            norms[i] = profiles.norm[candidate]
            slots[candidate] = 0
            if config.has_ratings:
                means[i] = profiles.mean[candidate]
        convert_sums_to_similarities(
            config, profiles, row, means, norms, sums, similarities[:count]
        )
        for sum_index in range(len(sums)):
            for i in range(count):
                sums[sum_index, i] = 0

        kept_count = np.uint64(0)
        for i in range(count):
            candidate = candidates[i]
            similarity = similarities[i]
            candidates[kept_count] = candidate
            similarities[kept_count] = similarity
            kept_count += np.uint64((similarity != 0) & (candidate != row))
        out.start[index] = used
        out.size[index] = kept_count
        used += out.size[index]
    return used
