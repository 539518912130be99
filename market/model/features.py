"""The item and consumer features that strategies can read before any purchase."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import Bools, Floats, Ints, standardize_columns
from strategies._utils.errors import InputError
from strategies._utils.validation import validate_features

MAX_INDICATORS = 50  # for categories, and again for title words, which bounds the column count
MAX_METADATA_FEATURES = 2 * MAX_INDICATORS + 1
MAX_INDICATOR_STD = 0.5  # the log price is scaled to this, so that it cannot dominate
WORD_PATTERN = re.compile(r"[^\W\d_]{3,}")


def build_item_features(
    world: World, noise: float | None, public_categories: bool, draws: Draws
) -> Floats | None:
    """Build the item features that strategies see.

    Args:
        world: The market.
        noise: `items.feature_noise`. If set, a taste without features exposes its item points,
            or else its one-hot categories.
        public_categories: Whether a fitted market's features include its categories.
        draws: The random stream for the noise.

    Returns:
        An array of shape `(n_items, n_features)`, or None if the market has no item features.
    """
    preferences = world.preferences
    features = preferences.item_features
    if world.fitted:
        # Its item points were fitted to the purchases, so exposing them would leak the history.
        categories = preferences.categories if public_categories else None
        features = build_metadata_features(categories, world.items.titles, world.items.price)
    elif features is None and noise is not None:
        features = preferences.item_points
        categories = preferences.categories
        if features is None and categories is not None:
            features = categories[:, None] == np.arange(categories.max() + 1)
    return add_feature_noise("item", features, world.n_items, noise, draws)


def build_consumer_features(world: World, noise: float | None, draws: Draws) -> Floats | None:
    """Build the consumer features that strategies see, of shape `(n_consumers, n_features)`.

    If `noise` is set, a taste without features exposes its consumer points. The result is None if
    the market has no consumer features.
    """
    features = world.preferences.consumer_features
    if features is None and noise is not None:
        features = world.preferences.consumer_points
    return add_feature_noise("consumer", features, world.n_consumers, noise, draws)


def build_metadata_features(
    categories: Ints | None, titles: Sequence[str | None] | None, price: Floats | None
) -> Floats | None:
    """Encode an item file as indicators of frequent categories and title words, and log price.

    Each argument has an entry for each item, or is None if the file lacks that column.

    Returns:
        An array of shape `(n_items, n_features)`, or None if there is nothing to encode.
    """
    blocks: list[Any] = []
    if categories is not None:
        blocks.append(_encode_indicators(categories.tolist(), lambda category: [category]))
    if titles is not None:
        blocks.append(
            _encode_indicators(titles, lambda title: WORD_PATTERN.findall((title or "").lower()))
        )
    if price is not None:
        log_price = np.log1p(np.nan_to_num(price).clip(0))
        blocks.append(MAX_INDICATOR_STD * standardize_columns(log_price[:, None]))
    return np.hstack(blocks, dtype=float) if any(block.size for block in blocks) else None


def add_feature_noise(
    entity: str, features: Any, count: int, noise: float | None, draws: Draws
) -> Floats | None:
    """Return a validated copy of `features` with Gaussian noise, or None if `features` is None.

    Args:
        entity: "item" or "consumer", which names the random stream and the key in errors.
        features: An array of shape `(count, n_features)`, or None.
        count: The expected number of rows.
        noise: The standard deviation of the noise, as a multiple of each column's.
        draws: The random stream for the noise.

    Raises:
        InputError: If `features` is malformed, or is None although `noise` is set.
    """
    if features is None:
        if noise is not None:
            raise InputError(
                f"{entity}s.feature_noise is {noise:g}, but this market has no {entity} features"
            )
        return None
    matrix = validate_features(f"{entity}_features", features, count)
    if noise:
        matrix += draws.of(entity).generator().normal(0, noise * matrix.std(axis=0), matrix.shape)
    return matrix


def _encode_indicators(entries: Sequence[Any], tokenize: Callable[[Any], list[Any]]) -> Bools:
    """Return a row for each entry, and a column for each of the most frequent tokens."""
    entry_tokens = {entry: tokenize(entry) for entry in set(entries)}  # many items share an entry
    counts = Counter(chain.from_iterable(entry_tokens[entry] for entry in entries))
    frequent = counts.most_common(MAX_INDICATORS)
    token_columns = {token: column for column, (token, _) in enumerate(frequent)}
    indicators = np.zeros((len(entry_tokens), len(token_columns)), bool)
    for row, tokens in zip(indicators, entry_tokens.values(), strict=True):
        row[[token_columns[token] for token in tokens if token in token_columns]] = True
    entry_rows = {entry: row for row, entry in enumerate(entry_tokens)}
    return indicators[[entry_rows[entry] for entry in entries]]
