"""The manifest's description of a run. It is JSON data, from which no code can be loaded."""

import json
import platform
from functools import cache
from importlib.metadata import version
from numbers import Real
from typing import Any, cast

from market.config.schema import Scenario
from market.config.serialization import CUSTOM_KIND, get_object_parameters, to_table
from market.log.details import FittedMarketDetails, LogDetails
from market.log.schema import Manifest
from market.simulation.routing import CALLER_LABEL, Route
from strategies.registry import STRATEGIES
from strategies.spec import Schedule

VERSIONED_PACKAGES = "recmarket", "numpy", "scipy", "numba", "simpy", "polars"
MAX_PARAMETER_LENGTH = 100  # a longer list in a user's object is not recorded


def create_manifest(
    scenario: Scenario, seed: int, *, has_ratings: bool, has_clicks: bool
) -> Manifest:
    """Return the manifest of a new run, without the fields that `record_strategies` sets."""
    return Manifest(
        name=scenario.name,
        steps=scenario.steps,
        slate=scenario.site.slate,
        product_slate=scenario.site.product.slate if scenario.site.product else 0,
        cart_slate=scenario.site.cart.slate if scenario.site.cart else 0,
        has_clicks=has_clicks,
        feedback="ratings" if has_ratings else "purchases",
        objective=scenario.objective,
        seed=seed,
        scenario=to_json_compatible(to_table(scenario)),
        versions=dict(get_versions()),
        details=cast(LogDetails, get_fitted_market_details(scenario)),
    )


def get_fitted_market_details(scenario: Scenario) -> FittedMarketDetails:
    """Return a fitted market's source file and fit check, or nothing for any other market."""
    if not scenario.fitted:
        return {}
    parameters = scenario.fitted.parameters
    return {
        "source": scenario.source,
        "fit": to_json_compatible(parameters.check),
        "real_margins": parameters.dataset.margin is not None,
    }


def record_strategies(manifest: Manifest, routes: list[Route]) -> None:
    """Set `manifest.strategy` and `manifest.strategies` from the schedule of each route."""
    specs = {
        route.arm: str(Schedule(tuple(runner.stage for runner in route.runners)))
        for route in routes
    }
    arm_specs = (f"{arm}: {spec}" for arm, spec in specs.items())
    manifest.strategy = specs.get(None) or " | ".join(arm_specs)
    manifest.strategies = []
    for route in routes:
        for runner in route.runners:
            stage = runner.stage
            package = STRATEGIES.get_distribution(stage.name) if stage.is_registered else None
            manifest.strategies.append(
                {
                    "arm": route.arm,
                    "label": runner.label,
                    "name": stage.name,
                    "package": package,
                    "when": stage.condition,
                    "at": stage.threshold,
                    "parameters": to_json_compatible(runner.parameters),
                }
            )


def record_caller(manifest: Manifest, step: int) -> None:
    """Record the first `step` with a caller's slates, so that no strategy is credited with them."""
    if "caller_from" in manifest.details:
        return
    # A new dict, because the logs returned so far share the old one.
    manifest.details = manifest.details | {"caller_from": step}
    manifest.strategy = CALLER_LABEL if step == 1 else f"{manifest.strategy}+{CALLER_LABEL}@{step}"


def to_json_compatible(value: Any) -> Any:
    """Convert `value` to JSON types. A user's object becomes its name and simple parameters."""
    text = json.dumps(value, default=_encode_object, skipkeys=True)
    return json.loads(text, parse_constant=str)


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that can affect a run's events."""
    package_versions = {name: version(name) for name in VERSIONED_PACKAGES}
    return {"python": platform.python_version()} | package_versions


def get_simple_parameters(component: Any) -> dict[str, Any]:
    """Return the parameters of `component` that are numbers, strings, None or short lists."""
    parameters = get_object_parameters(component)
    return {name: value for name, value in parameters.items() if _is_simple(value)}


def _is_simple(value: Any) -> bool:
    is_short_list = isinstance(value, list | tuple) and len(value) <= MAX_PARAMETER_LENGTH
    entries = value if is_short_list else [value]
    return all(isinstance(entry, str | Real | None) for entry in entries)


def _encode_object(value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return value.item()
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return get_simple_parameters(value) | {"kind": CUSTOM_KIND, "class": name}
