"""The base class of the preferences that a dynamic puts around those of a world."""

from market.model.preferences.base import Preferences
from strategies._utils.arrays import Bools, Floats, Ints


class PreferencesWrapper(Preferences):
    """Preferences that equal `base`, except in the methods that a subclass overrides."""

    def __init__(self, base: Preferences) -> None:
        self.base = base
        for name in Preferences.__annotations__:
            setattr(self, name, getattr(base, name))

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        return self.base.utility(consumers, items)

    def relevant(self, consumers: Ints, items: Ints, utility: Floats) -> Bools:
        return self.base.relevant(consumers, items, utility)

    def appeal(self, consumers: Ints, items: Ints) -> Floats | float:
        return self.base.appeal(consumers, items)

    def interest(
        self, consumers: Ints, items: Ints, utility: Floats, best_utility: Floats
    ) -> Floats:
        return self.base.interest(consumers, items, utility, best_utility)

    def rating(self, consumers: Ints, items: Ints, utility: Floats, noise: Floats) -> Floats:
        return self.base.rating(consumers, items, utility, noise)

    def quantity(self, consumers: Ints, items: Ints, noise: Floats) -> Floats:
        return self.base.quantity(consumers, items, noise)

    def move(self, consumers: Ints, items: Ints, share: float) -> None:
        self.base.move(consumers, items, share)
