"""The scenario schema: the classes that scripts construct, and into which TOML is loaded."""

import math
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal, Optional, Self, TypeVar

import attrs

from market.formatting import format_count, format_list
from market.log.schema import ALL_SEGMENTS
from market.model.choice.base import Choice
from market.model.choice.basic import FirstChoice, WeightedChoice
from market.model.choice.logit import LogitChoice
from market.model.dynamics.base import Dynamic
from market.model.dynamics.lifecycle import Churn
from market.model.fitted.market import FittedMarket
from market.model.preferences.base import Taste
from market.model.preferences.vector import VectorTaste
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.validation import Probability, Range, Weight, config_class, validate_value
from strategies.session import Placement
from strategies.spec import Schedule, get_strategy_names

MAX_STEPS = 1_000_000
MAX_CONSUMERS = 50_000_000

Step = Annotated[int, Range(1, MAX_STEPS)]
PriorCount = Annotated[int, Range(0, 1_000_000)]
BasketSize = Annotated[float, Range(1, 1000)]
SlateSize = Annotated[int, Range(1, 1000)]
FeatureNoise = Annotated[float, Range(0, 1000)]
FallbackKind = Literal["random", "popular"]

# A key whose default depends on other keys. It accepts None, which `Scenario` replaces when it is
# constructed, so that the code that reads a scenario never sees None.
T = TypeVar("T")
if TYPE_CHECKING:
    Resolved = Annotated[T, "resolved by Scenario"]
else:
    Resolved = Optional
UNSET: Any = None

REMAINDER_SEGMENT = "other"  # the consumers who are in no named segment
SHARE_TOLERANCE = 1e-9


@config_class
class Items:
    """The catalog.

    Attributes:
        count: The number of items, including those that launch later.
        public_categories: Whether strategies may read the items' categories.
        feature_noise: If set, strategies see item features, with noise of this many standard
            deviations.
        price: The median price. By default the market has no prices.
        price_spread: The standard deviation of the log price.
        margin: The mean share of the price that the shop keeps.
        margin_spread: An item's share is uniform within this distance of `margin`.
        stock: The initial units of each item. By default stock is unlimited.
    """

    count: Annotated[int, Range(1, 10_000_000)]
    public_categories: bool = False
    feature_noise: FeatureNoise | None = None
    price: Weight | None = None
    price_spread: Annotated[float, Range(0, 5)] = 0.0
    margin: Probability = 0.3
    margin_spread: Probability = 0.0
    stock: Annotated[int, Range(0, 10**9)] | None = None


@config_class
class Sellers:
    """The owners of the items.

    Attributes:
        count: The number of sellers, each of whom has at least one item.
        specialised: Whether each seller's items are similar. If false, they are random.
    """

    count: Annotated[int, Range(1, 1_000_000)]
    specialised: bool = True


@config_class
class Segment:
    """A group of consumers, whose size is exactly one of `share`, `count` and `per_step`.

    Each other key that is set overrides the one in `Consumers`.

    Attributes:
        share: The segment's share of `consumers.count`.
        count: The segment's number of consumers, out of `consumers.count`.
        per_step: The number of consumers who join in each step, in addition to `consumers.count`.
        purchase_probability: The probability of a visit to buy, in each step.
        browse_probability: The probability of otherwise visiting to browse.
        choice: The choice model, which replaces the general one entirely.
        basket: The mean basket size.
        joins: The first step on which the segment's consumers may visit.
        prior_ratings: The number of random items that each has purchased before the run.
        prior_share: A share of the catalog that is added to `prior_ratings`.
    """

    share: Probability | None = None
    count: Annotated[int, Range(0, MAX_CONSUMERS)] | None = None
    per_step: Annotated[float, Range(0, MAX_CONSUMERS)] | None = None
    purchase_probability: Probability | None = None
    browse_probability: Probability | None = None
    choice: Choice | None = None
    basket: BasketSize | None = None
    joins: Step | None = None
    prior_ratings: PriorCount | None = None
    prior_share: Probability | None = None

    def __attrs_post_init__(self) -> None:
        keys = [key for key in ("share", "count", "per_step") if getattr(self, key) is not None]
        if len(keys) != 1:
            raise InputError(
                "a segment needs exactly one of share, count and per_step, "
                f"got {format_list(keys) or 'none'}"
            )


@config_class
class Consumers:
    """The population.

    Attributes:
        count: The number of consumers, including those who join later.
        purchase_probability: The probability of a visit to buy, in each step.
        browse_probability: The probability of otherwise visiting to browse.
        choice: The model of what a visitor buys. If it is unset, the `Scenario` uses `LogitChoice`
            in a market that has prices or is fitted, and otherwise `FirstChoice`.
        basket: The mean number of items that a visitor comes to buy.
        repeats: Whether a consumer can be offered, and can buy, an item that they own.
        feature_noise: If set, strategies see consumer features, with noise of this many standard
            deviations.
        joins: The first step on which consumers may visit.
        prior_ratings: The number of random items that each has purchased before the run.
        prior_share: A share of the catalog that is added to `prior_ratings`.
        segments: Groups with separate settings, by name. The remainder is called "other".
    """

    count: Annotated[int, Range(1, MAX_CONSUMERS)]
    purchase_probability: Probability = 1.0
    browse_probability: Probability = 0.0
    choice: Resolved[Choice] = UNSET
    basket: BasketSize = 1.0
    repeats: bool = False
    feature_noise: FeatureNoise | None = None
    joins: Step = 1
    prior_ratings: PriorCount = 0
    prior_share: Probability = 0.0
    segments: dict[str, Segment] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        if reserved := {ALL_SEGMENTS, REMAINDER_SEGMENT, ""} & self.segments.keys():
            raise InputError(f"segments: the name {reserved.pop()!r} is reserved")
        total_share = sum(self._get_segment_sizes()) / self.count
        if total_share > 1 + SHARE_TOLERANCE:
            raise InputError(
                f"segments: their shares add up to {total_share:.4g}, which is above 1"
            )

    def include_arrivals(self, steps: int) -> "Consumers":
        """Return the population of a run of `steps` steps, in which every segment has a `count`.

        The consumers of segments with a `per_step` are added to the total `count`.

        Raises:
            InputError: If the total exceeds `MAX_CONSUMERS`.
        """
        counts = {name: group.count for name, group in self.split_by_segment().items()}
        arrivals = {
            name: round(segment.per_step * max(0, steps + 1 - (segment.joins or self.joins)))
            for name, segment in self.segments.items()
            if segment.per_step is not None
        }
        total_count = self.count + sum(arrivals.values())
        if total_count > MAX_CONSUMERS:
            name = max(arrivals, key=arrivals.__getitem__)
            raise InputError(
                f"consumers.segments.{name}.per_step is {self.segments[name].per_step:,.10g}, "
                f"which makes {total_count:,} consumers in {format_count(steps, 'step')}; "
                f"a run can have at most {MAX_CONSUMERS:,}"
            )
        counts |= arrivals
        segments = {
            name: attrs.evolve(segment, share=None, per_step=None, count=counts.get(name, 0))
            for name, segment in self.segments.items()
        }
        return attrs.evolve(self, count=total_count, segments=segments)

    def split_by_segment(self) -> dict[str, "Consumers"]:
        """Return each nonempty segment by name, as `Consumers` with its count and settings."""
        defaults = attrs.evolve(self, segments={})
        groups = {}
        assigned_count = 0
        cumulative_size = 0.0
        sizes = self._get_segment_sizes()
        for (name, segment), size in zip(self.segments.items(), sizes, strict=True):
            cumulative_size += size  # rounding this keeps every count within 1 of its exact size
            count = math.floor(cumulative_size + 0.5) - assigned_count
            assigned_count += count
            if count:
                overrides = {
                    key: value
                    for key, value in attrs.asdict(segment, recurse=False).items()
                    if value is not None and key not in ("share", "count", "per_step")
                }
                groups[name] = attrs.evolve(defaults, count=count, **overrides)
        if remainder := self.count - assigned_count:
            name = REMAINDER_SEGMENT if self.segments else ALL_SEGMENTS
            groups[name] = attrs.evolve(defaults, count=remainder)
        return groups

    def count_prior_ratings(self, n_items: int) -> int:
        """Return the number of items that each consumer has purchased before the run."""
        return min(n_items, self.prior_ratings + round(self.prior_share * n_items))

    def _get_segment_sizes(self) -> list[float]:
        segments = self.segments.values()
        return [segment.count or (segment.share or 0) * self.count for segment in segments]


@config_class
class Arm:
    """One arm of an A/B test.

    Attributes:
        strategy: The spec of the arm's strategy.
        share: The arm's share of the consumers. Arms without one divide the remainder equally.
    """

    strategy: str
    share: Probability | None = None

    def __attrs_post_init__(self) -> None:
        Schedule.of(self.strategy)  # validates the spec


@config_class
class PageSlate:
    """The slate on one kind of page.

    Attributes:
        slate: The number of positions.
        strategy: The spec of its strategy. By default, the home page's strategy serves it.
    """

    slate: SlateSize = 4
    strategy: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.strategy is not None:
            Schedule.of(self.strategy)  # validates the spec


@config_class
class ProductPage(PageSlate):
    """The slate on an item's page, whose context is that item."""


@config_class
class CartPage(PageSlate):
    """The slate before checkout, whose context is the basket."""


@config_class
class Site:
    """The slates that the site serves, and the strategies that fill them.

    Attributes:
        slate: The number of positions on the home page.
        strategy: The spec of the strategy, if there are no arms.
        arms: The arms of an A/B test, by name.
        history: Whether the arms learn from one shared history, or from separate ones.
        separate_from: Separate histories share the events before this step.
        interleaved: Whether two arms alternate at the positions of every slate.
        switchback: If set, each arm in turn serves all consumers for this many steps.
        product: The slate on product pages. By default they have none.
        cart: The slate before checkout. By default there is none.
        placement: Where a run's strategy, or the arms, serve. If it is not "home", the other
            pages keep the scenario's strategies.
        fallback: What fills the positions that a strategy leaves empty. If it is unset, the
            `Scenario` uses "popular" in a fitted market, and otherwise "random".
    """

    slate: SlateSize = 10
    strategy: str = "popular"
    arms: dict[str, Arm] = attrs.field(factory=dict)
    history: Literal["shared", "separate"] = "shared"
    separate_from: Step = 1
    interleaved: bool = False
    switchback: Step | None = None
    product: ProductPage | None = None
    fallback: Resolved[FallbackKind] = UNSET
    cart: CartPage | None = None
    placement: Placement = "home"

    def __attrs_post_init__(self) -> None:
        Schedule.of(self.strategy)  # validates the spec
        if self.placement not in self.placements:
            raise InputError(
                f"placement is {self.placement!r}, but the site has no slate there; "
                f"set site.{self.placement}.slate"
            )
        shares = self.get_arm_shares().values()
        if self.arms and (min(shares) < -SHARE_TOLERANCE or not math.isclose(sum(shares), 1)):
            total = sum(arm.share or 0 for arm in self.arms.values())
            raise InputError(f"arms: their shares must add up to 1, not {total:g}")
        if self.interleaved and (len(self.arms) != 2 or self.switchback):
            conflict = "a switchback" if self.switchback else format_count(len(self.arms), "arm")
            raise InputError(f"interleaved needs two arms, and no switchback, got {conflict}")
        if self.switchback or self.interleaved:
            design = "switchback" if self.switchback else "interleaved"
            if len(self.arms) < 2 or any(arm.share is not None for arm in self.arms.values()):
                raise InputError(f"{design} needs two or more arms, and none with a share")
            if self.history != "shared":
                raise InputError(
                    f"history is {self.history!r}, but with {design} every arm serves every "
                    "consumer, so history is shared"
                )

    @cached_property
    def placements(self) -> dict[Placement, PageSlate]:
        """The slate on each kind of page that has one, in the order of a visit."""
        pages: dict[Placement, PageSlate | None] = {
            "home": PageSlate(slate=self.slate, strategy=self.strategy),
            "product": self.product,
            "cart": self.cart,
        }
        return {placement: page for placement, page in pages.items() if page}

    @property
    def fixed_specs(self) -> dict[Placement, str]:
        """The spec for each placement that a run's strategy, or the arms, do not serve."""
        return {
            placement: page.strategy or self.strategy
            for placement, page in self.placements.items()
            if placement != self.placement and (page.strategy or self.placement != "home")
        }

    @property
    def fixed_strategy_names(self) -> list[str]:
        """The names of the strategies in `fixed_specs`."""
        return get_strategy_names(list(map(Schedule.of, self.fixed_specs.values())))

    def get_strategy_key(self, placement: Placement) -> str:
        """Return the dotted key whose spec serves `placement` by default."""
        has_spec = placement != "home" and self.placements[placement].strategy
        return f"site.{placement}.strategy" if has_spec else "site.strategy"

    def get_arm_shares(self) -> dict[str, float]:
        """Return each arm's share of the consumers, by name."""
        shares = [arm.share for arm in self.arms.values() if arm.share is not None]
        default = (1 - sum(shares)) / max(1, len(self.arms) - len(shares))
        return {
            name: default if arm.share is None else arm.share for name, arm in self.arms.items()
        }

    def get_strategy_specs(self) -> dict[str, str]:
        """Return every strategy spec of the site, by its dotted key."""
        specs = {"site.strategy": self.strategy}
        specs |= {f"site.arms.{name}.strategy": arm.strategy for name, arm in self.arms.items()}
        for placement, page in self.placements.items():
            specs[self.get_strategy_key(placement)] = page.strategy or self.strategy
        return specs


@config_class
class Scenario:
    """A market, and the site that serves it.

    Attributes:
        steps: The length of a run.
        items: The catalog.
        consumers: The population.
        name: The name in listings and reports.
        description: The description in listings and reports.
        taste: The model of the consumers' true preferences, or a fitted market.
        objective: The metric by which a study ranks strategies. By default it is "revenue" if the
            market has prices and no slate is forced, and otherwise "utility_per_visit", or
            "total_utility" under churn.
        sellers: The owners of the items. By default there are none.
        site: The slates and their strategies.
        strategies: This market's default parameters, by strategy name.
        dynamics: The dynamics by name, which run in this order after each step.
        sensitivity: The distributions of uncertain keys, by dotted key, from which a study draws
            for each seed. Each is a list of values, or a table with the standard `error`.
        source: The path of the scenario's file, for messages and to resolve relative paths.
        unset_keys: The dotted keys that were left to a default that depends on other keys.
            `load_scenario` resolves them again after it applies overrides.
    """

    steps: Step
    items: Items
    consumers: Consumers
    name: str = "scenario"
    description: str = ""
    taste: Taste | FittedMarket = attrs.field(factory=VectorTaste)
    objective: Resolved[str] = UNSET
    sellers: Sellers | None = None
    site: Site = attrs.field(factory=Site)
    strategies: dict[str, dict[str, Any]] = attrs.field(factory=dict)
    dynamics: dict[str, Dynamic] = attrs.field(factory=dict)
    sensitivity: dict[str, tuple[Any, ...] | dict[str, Any]] = attrs.field(factory=dict)
    source: str | None = attrs.field(default=None, eq=False, repr=False)
    unset_keys: tuple[str, ...] = attrs.field(init=False, default=(), eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if self.sellers and self.sellers.count > self.items.count:
            raise InputError(
                f"sellers.count is {self.sellers.count:,}, but there are only "
                f"{self.items.count:,} items, and each seller needs one"
            )
        for key, entry in self.sensitivity.items():
            if isinstance(entry, dict):
                _validate_error_table(key, entry)
        for key, spec in self.site.get_strategy_specs().items():
            with prefix_errors(key):
                _reject_code_references(Schedule.of(spec))
        # A fitted market's prices are unknown until `load_fitted_parameters` reconstructs this.
        if not self.fitted or self.fitted.loaded_parameters is not None:
            self._resolve_defaults()

    @property
    def has_prices(self) -> bool:
        """Whether items have prices, from `items.price` or from a fitted market's dataset."""
        if self.fitted and self.fitted.parameters.dataset.price is not None:
            return True
        return self.items.price is not None

    @property
    def n_items(self) -> int:
        """The number of items in the whole run, including those that a fitted market launches."""
        return self.items.count + (self.fitted.count_launches(self.steps) if self.fitted else 0)

    @property
    def fitted(self) -> FittedMarket | None:
        """`taste`, if it is a fitted market."""
        return self.taste if isinstance(self.taste, FittedMarket) else None

    @property
    def choices(self) -> dict[str, Choice]:
        """The general choice, and each segment's that replaces it, by dotted key."""
        return {"consumers.choice": self.consumers.choice} | {
            f"consumers.segments.{name}.choice": segment.choice
            for name, segment in self.consumers.segments.items()
            if segment.choice
        }

    @property
    def nonempty_segments(self) -> dict[str, Consumers]:
        """The count and the settings of each segment that has consumers in a run, by name."""
        return self.consumers.include_arrivals(self.steps).split_by_segment()

    def is_slate_forced(self, choice: Choice) -> bool:
        """Return whether `choice` is a built-in one that buys from a slate at any price."""
        if not isinstance(choice, LogitChoice):
            return isinstance(choice, FirstChoice | WeightedChoice)
        return choice.is_forced(has_prices=self.has_prices, is_fitted=self.fitted is not None)

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `attrs.evolve`, it keeps `unset_keys` unset."""
        fields: dict[str, Any] = {}
        for key in self.unset_keys:
            fields |= self._build_field_change(key, UNSET)
        return attrs.evolve(self, **fields | changes)

    def _resolve_defaults(self) -> None:
        """Replace each unset key by its default, and record it in `unset_keys`."""
        # If shoppers could not decline, a slate of the most expensive items would win.
        default_choice = LogitChoice() if self.has_prices or self.fitted else FirstChoice()
        defaults = {
            "objective": self._select_default_objective(default_choice),
            "consumers.choice": default_choice,
            # A real shop shows its best sellers to a visitor about whom it knows nothing.
            "site.fallback": "popular" if self.fitted else "random",
        }
        unset_keys = tuple(key for key in defaults if attrgetter(key)(self) is UNSET)
        fields: dict[str, Any] = {"unset_keys": unset_keys}
        for key in unset_keys:
            fields |= self._build_field_change(key, defaults[key])
        for name, value in fields.items():
            object.__setattr__(self, name, value)  # the class is frozen

    def _select_default_objective(self, default_choice: Choice) -> str:
        # The cheapest items can win on utility if shoppers can decline, and the most expensive win
        # on revenue if they cannot.
        if self.has_prices and not any(
            self.is_slate_forced(default_choice if segment.choice is UNSET else segment.choice)
            for segment in self.nonempty_segments.values()
        ):
            return "revenue"
        # A strategy can raise a mean per visit by making the light buyers churn.
        has_churn = any(isinstance(dynamic, Churn) for dynamic in self.dynamics.values())
        return "total_utility" if has_churn else "utility_per_visit"

    def _build_field_change(self, key: str, value: Any) -> dict[str, Any]:
        """Return the field, with its new value, in which the dotted `key` equals `value`."""
        field, _, subkey = key.partition(".")
        return {field: attrs.evolve(getattr(self, field), **{subkey: value}) if subkey else value}


def _validate_error_table(key: str, table: dict[str, Any]) -> None:
    if table.keys() != {"error"}:  # TOML reads an unquoted dotted key as such a table
        raise InputError(
            f"sensitivity: the table of {key} needs the key error and no other, got {list(table)}; "
            'write a dotted key in quotes, as in "consumers.basket" = [1, 3]'
        )
    validate_value(f'sensitivity."{key}".error', table["error"], Weight)


def _reject_code_references(schedule: Schedule) -> None:
    for stage in schedule.stages:
        if not stage.is_registered:
            raise InputError(
                f"a scenario can name registered strategies only; to run the code in "
                f"{stage.label!r}, pass it as the strategy (--strategy) yourself"
            )
