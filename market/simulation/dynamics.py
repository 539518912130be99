"""The execution of a scenario's dynamics, and the propagation of their changes."""

import copy
from collections.abc import Mapping

import numpy as np

from market.log.schema import ChangeType
from market.model.dynamics.base import Dynamic
from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.tables import write_column
from market.model.world import Change, Effect, World
from strategies._utils.arrays import NO_IDS, Ints
from strategies._utils.errors import RunError, prefix_errors, wrap_errors

# The log stores these attributes of the preferences once, for the whole run.
CONSTANT_ATTRIBUTES = "item_points", "categories"


class DynamicsRunner:
    """Starts the dynamics on construction, and calls them after each step.

    Attributes:
        by_name: The dynamics, in calling order.
        last_changes: The changes collected since the current step began, or since starting.
        change_names: The distinct names of all changes so far. The log stores indices into it.
    """

    def __init__(self, world: World, by_name: Mapping[str, Dynamic], draws: Draws) -> None:
        self._world = world
        self.by_name = by_name
        self._draws = draws.of("dynamic")
        for name, dynamic in by_name.items():
            if start := getattr(dynamic, "start", None):
                with prefix_errors(f"dynamics.{name}"):
                    start(world, self._draws.of(name, 0))
                # A price written to the array is a base price; one from `set_price` is a change.
                world.items.reset_base_prices(_get_repriced_items(world.pending_changes))
        world.items.on_sale &= world.items.launched <= 0
        self._propagate_on_sale()
        world.consumers.freeze()
        world.items.freeze()
        self._launch_steps = set(np.unique(world.items.launched).tolist())
        self._constants = {
            name: copy.copy(getattr(world.preferences, name))
            for name in (CONSTANT_ATTRIBUTES if by_name else ())
        }
        self.change_names: list[str] = []
        self.last_changes: list[Change] = []
        self.collect_changes()

    @property
    def reports_tastes(self) -> bool:
        """Whether every dynamic declares that it reports each taste that it changes."""
        return all(getattr(dynamic, "reports_tastes", False) for dynamic in self.by_name.values())

    def begin_step(self) -> list[Change]:
        """Increment the world's step, launch its items, and return the changes since the last."""
        world = self._world
        world.step += 1
        changes = self.last_changes
        self.last_changes = []
        if world.step in self._launch_steps:
            launched = np.flatnonzero(world.items.launched == world.step)
            is_available = world.listed & world.items.in_stock
            write_column(world.items.on_sale, launched, is_available[launched])
            world.offset_retirements(int(world.listed[launched].sum()))
            changes.append(Change(ChangeType.LAUNCHED, None, launched, None, Effect.ON_SALE))
        if any(Effect.ON_SALE in change.effect for change in changes):
            self._propagate_on_sale()
        return changes

    def end_step(self, outcome: Outcome) -> None:
        """Call each dynamic with `outcome`.

        Raises:
            RunError: If a dynamic fails, or modifies one of `CONSTANT_ATTRIBUTES`.
        """
        for name, dynamic in self.by_name.items():
            with wrap_errors(f"dynamic {name}"):
                dynamic(self._world, outcome, self._draws.of(name, outcome.step))
        for name, expected in self._constants.items():
            if not np.array_equal(expected, getattr(self._world.preferences, name)):
                raise RunError(
                    f"a dynamic changed preferences.{name}, which must be constant because the log "
                    "stores it once; retire the item and launch another, or change the consumers' "
                    "tastes"
                )

    def collect_changes(self) -> list[Change]:
        """Move the world's pending changes to `last_changes`, and return them."""
        changes = self._world.pending_changes
        self._world.pending_changes = []
        self.last_changes += changes
        self.change_names += sorted({change.name for change in changes} - set(self.change_names))
        if any(Effect.LAUNCHES in change.effect for change in changes):
            self._launch_steps.add(self._world.step + 1)
        return changes

    def _propagate_on_sale(self) -> None:
        self._world.eligibility.set_on_sale(self._world.items.on_sale)
        self._world.groups.refresh()


def _get_repriced_items(changes: list[Change]) -> Ints:
    item_arrays = [
        change.items
        for change in changes
        if Effect.PRICES in change.effect and change.items is not None
    ]
    return np.concatenate([NO_IDS, *item_arrays])
