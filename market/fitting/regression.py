"""Logistic regression with a position bias and item effects, by Fisher scoring."""

from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule when it is first used

from strategies._utils.arrays import Floats, Ints

MAX_ITERATIONS = 50
CONVERGENCE_TOLERANCE = 1e-3
PRIOR_PRECISION = 0.05  # keeps a coefficient finite if the data do not determine it
INITIAL_ITEM_VARIANCE = 0.1
MIN_ITEM_VARIANCE = 1e-8


class RegressionFit(NamedTuple):
    """The result of `fit_logistic_regression`.

    Attributes:
        coefficients: One for each column of the design, and then the position bias.
        errors: Their standard errors.
        item_effects: `(n_items,)`.
    """

    coefficients: Floats
    errors: Floats
    item_effects: Floats


def fit_logistic_regression(
    design: Floats,
    outcomes: Floats,
    clusters: Ints,
    *,
    offset: Floats | float = 0.0,
    scale: Floats | float = 1.0,
    ranks: Ints | None = None,
    items: Ints | None = None,
    n_items: int = 1,
) -> RegressionFit:
    """Fit `scale * rank ** -bias * logistic(design @ coefficients + offset + item effect)`.

    The item effects have a normal prior whose variance is estimated too (MacKay 1992).

    Args:
        design: `(n_rows, n_columns)`.
        outcomes: 0 or 1, `(n_rows,)`.
        clusters: The ids of groups of dependent rows, for the standard errors.
        offset: A known term of the log odds.
        scale: A known factor on the probability, at most 1.
        ranks: From 1. By default there is no position bias.
        items: The item of each row. By default there are no item effects.
        n_items: The number of item effects.
    """
    log_ranks = np.zeros(len(outcomes)) if ranks is None else np.log(ranks)
    item_ids = np.zeros(len(outcomes), np.int64) if items is None else items
    variance = MIN_ITEM_VARIANCE if items is None else INITIAL_ITEM_VARIANCE
    coefficients = np.zeros(design.shape[1] + 1)
    effects = np.zeros(n_items)
    for _ in range(MAX_ITERATIONS):
        attraction = scipy.special.expit(design @ coefficients[:-1] + offset + effects[item_ids])
        probability = (scale * np.exp(-coefficients[-1] * log_ranks) * attraction).clip(
            1e-9, 1 - 1e-9
        )
        # The derivatives of the log probability, by the item effect and by the coefficients.
        item_slopes = 1 - attraction
        slopes = np.column_stack([design * item_slopes[:, None], -log_ranks])
        weights = probability / (1 - probability)
        residuals = (outcomes - probability) / (1 - probability)

        # The item effects have a diagonal information matrix, so they are eliminated first.
        item_information = np.bincount(item_ids, weights * item_slopes**2, n_items) + 1 / variance
        item_gradient = np.bincount(item_ids, residuals * item_slopes, n_items) - effects / variance
        cross_terms = _sum_by_id(item_ids, slopes * (weights * item_slopes)[:, None], n_items)
        projection = cross_terms / item_information[:, None]
        information = (slopes.T * weights) @ slopes - cross_terms.T @ projection
        inverse = np.linalg.inv(information + PRIOR_PRECISION * np.eye(len(information)))
        gradient = residuals @ slopes - PRIOR_PRECISION * coefficients - item_gradient @ projection
        update = inverse @ gradient
        item_update = item_gradient / item_information - projection @ update

        damping = max(1, np.abs(update).max())
        previous = coefficients
        coefficients = coefficients + update / damping
        coefficients[-1] = max(0, coefficients[-1])
        effects += (item_update / damping).clip(-1, 1)
        if items is not None:
            degrees_of_freedom = np.sum(1 - 1 / (variance * item_information))
            variance = max(
                float(effects @ effects / (degrees_of_freedom + 1e-12)), MIN_ITEM_VARIANCE
            )
        if np.abs(coefficients - previous).max() < CONVERGENCE_TOLERANCE:
            break

    scores = (slopes - item_slopes[:, None] * projection[item_ids]) * residuals[:, None]
    cluster_scores = _sum_by_id(clusters, scores, 0)
    score_variance = cluster_scores.T @ cluster_scores + projection.T @ projection / variance
    # The larger of the robust and the model's errors, since the former fail with few clusters.
    errors = np.sqrt(np.maximum(np.diag(inverse @ score_variance @ inverse), np.diag(inverse)))
    return RegressionFit(coefficients, errors, effects)


def _sum_by_id(ids: Ints, rows: Floats, n_ids: int) -> Floats:
    return np.column_stack([np.bincount(ids, column, n_ids) for column in rows.T]).astype(float)
