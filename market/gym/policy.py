"""The adapter that makes a trained agent a strategy, for runs and studies."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from market.gym.actions import ActionType, decode_actions
from market.gym.observations import (
    EpisodeType,
    Observation,
    ObservationEncoder,
    RecentImpressions,
    Request,
)
from strategies._utils.arrays import EMPTY, Ints
from strategies._utils.validation import validate_value
from strategies.history import Cursor, History
from strategies.memory import MemoryRequirements, RunSize


class Policy:
    """A strategy that passes each request to an agent, encoded as in `MarketEnv`.

    Like any strategy, it serves product pages only if `site.product.strategy` is unset.

    Args:
        act: A function from an observation to an action.
        episode: The `episode` of the environment that the agent was trained in.
        action: The `action` of that environment.
    """

    def __init__(
        self,
        act: Callable[[Observation], ArrayLike],
        *,
        episode: EpisodeType = "run",
        action: ActionType = "slate",
    ) -> None:
        self.act = act
        self._episode_type: EpisodeType = validate_value("episode", episode, EpisodeType)
        self._action_type: ActionType = validate_value("action", action, ActionType)
        self._cursor = Cursor()

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Estimate the bytes of the impressions, if observations include them."""
        return size.impressions_read if self._episode_type == "consumer" else {}

    def recommend(
        self, history: History, consumers: Ints, k: int, rng: np.random.Generator
    ) -> Ints:
        """Call `act` once per consumer, and return slates of shape `(len(consumers), k)`."""
        encoder = ObservationEncoder(history, self._update_recent_impressions(history))
        eligible = history.eligibility.mask(consumers)
        slates = np.full((len(consumers), k), EMPTY)
        for row, consumer in enumerate(np.asarray(consumers).tolist()):
            request = Request(consumer, history.context.item(consumer), k, eligible[row])
            action = np.asarray(self.act(encoder.encode_request(request)))
            [slates[row]] = decode_actions(
                self._action_type, action[None], history, k, eligible[row, None]
            )
        return slates

    def _update_recent_impressions(self, history: History) -> RecentImpressions | None:
        if self._episode_type == "run":
            return None
        if not self._cursor.follows(history.impressions):
            self._recent_impressions = RecentImpressions(history.n_consumers)
        unread = self._cursor.advance(history.impressions)
        self._recent_impressions.append(unread.consumers, unread.items)
        return self._recent_impressions
