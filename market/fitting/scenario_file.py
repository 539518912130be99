"""Converting a fit to the commented TOML that users edit, and that TOML to a `Scenario`."""

import json
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from market.config.schema import Scenario
from market.config.serialization import from_table
from market.fitting.calibration import FitResult
from market.fitting.uncertain_keys import ATTENTION_PER_BASKET_ITEM, SCALE_KEYS, UNCERTAIN_KEYS
from market.formatting import format_count
from market.model.fitted.market import FittedMarket

TEMPLATE = """\
# A market fitted by `recmarket fit`. Keep this file beside its arrays; the pair can be moved.
{description}
steps = {n_steps}  # {step_comment}
{objective}
[taste]
kind = "fitted"
{arrays}
digest = "{digest}"
{taste_keys}relevant_share = 0.05  # the share of the items that `precision` counts as relevant
launches = {launch_rate:.4g}  # new items in a step, besides items.count
{noise}
[items]
count = {n_items}
{public_categories}{items_keys}
[consumers]
count = {n_consumers}  # those in the history; fewer takes a sample
purchase_probability = {probability:.4g}  # a mean, around which each has their own
basket = {basket:.4g}  # a mean too
repeats = {repeats}
{consumers_keys}
[consumers.choice]
kind = "logit"
taste = {taste_weight:.4g}
{choice_keys}
[consumers.segments.existing]
share = 1.0

[consumers.segments.new]  # they arrive with no history, and buy at once
per_step = {arrival_rate:.4g}
basket = {first_basket:.4g}  # on that first visit
purchase_probability = {return_probability:.4g}  # after it

[site]
slate = {slate}

[sensitivity]  # each seed of a study draws these keys from their ranges or errors
{ranges}"""


def format_scenario(
    fit_result: FitResult, n_steps: int, name: str, *, arrays: str, digest: str
) -> str:
    """Return the TOML of a fitted scenario.

    Args:
        fit_result: The fit. In a backtest, its check is empty.
        n_steps: The length of a run.
        name: The name of the history, for the description.
        arrays: The name of the `.npz` file.
        digest: The digest of its arrays.
    """
    parameters = fit_result.parameters
    dataset = parameters.dataset
    activity = parameters.activity
    settings = _choose_settings(fit_result)
    description = f"Fitted to {format_count(len(dataset), 'purchase')} of {name}"
    has_margins = dataset.price is not None and dataset.margin is not None
    return TEMPLATE.format(
        description=tomli_w.dumps({"description": description}).strip(),
        n_steps=n_steps,
        step_comment=_format_step_comment(dataset.step, parameters.check.get("starts")),
        objective='objective = "margin"\n' if has_margins else "",
        arrays=tomli_w.dumps({"arrays": arrays}).strip(),
        digest=digest,
        launch_rate=fit_result.launch_rate,
        noise=_format_noise(fit_result),
        n_items=dataset.n_items,
        public_categories="public_categories = true\n" if any(dataset.categories) else "",
        n_consumers=dataset.n_consumers,
        probability=activity.purchase_probability.mean(),
        basket=activity.mean_basket,
        repeats=str(fit_result.repeats).lower(),
        taste_weight=fit_result.taste_weight,
        arrival_rate=activity.arrival_rate,
        first_basket=activity.first_basket.mean(),
        return_probability=activity.return_probability.mean(),
        slate=np.clip(dataset.n_items // 5, 1, 10),  # with all items on it, strategies would tie
        taste_keys=_format_keys(settings, "taste"),
        items_keys=_format_keys(settings, "items"),
        consumers_keys=_format_keys(settings, "consumers"),
        choice_keys=_format_keys(settings, "consumers.choice"),
        ranges="".join(
            f'"{key}" = {setting.range}\n' for key, setting in settings.items() if setting.range
        ),
    )


def parse_scenario(
    text: str, fit_result: FitResult, name: str, source: Path | None = None
) -> Scenario:
    """Parse the result of `format_scenario`, taking the arrays from `fit_result` and not a file."""
    table = tomllib.loads(text)
    taste = FittedMarket(
        arrays=table["taste"]["arrays"],
        digest=table["taste"]["digest"],
        loaded_parameters=fit_result.parameters,
    )
    return from_table({"name": name} | table, source, [taste])


def build_unsaved_scenario(fit_result: FitResult, n_steps: int, name: str) -> Scenario:
    """Return a scenario for the fit's own runs, without computing a digest."""
    text = format_scenario(fit_result, n_steps, name, arrays="", digest="")
    return parse_scenario(text, fit_result, name)


def _format_step_comment(step: str | None, start_date: str | None) -> str:
    if not step:
        return "synthetic, as the history has no times"
    return f"of {step} each, from {start_date}" if start_date else f"of {step} each"


def _format_noise(fit_result: FitResult) -> str:
    if fit_result.rating_noise is None:
        return ""
    levels = fit_result.parameters.rating_levels
    comment = f"in ratings, which run from {levels[0]:g} to {levels[-1]:g}"
    return f"noise = {fit_result.rating_noise:.4g}  # {comment}\n"


class _Setting(NamedTuple):
    """An uncertain key's value, its origin, and its entry in `[sensitivity]` as TOML, if any."""

    value: Any
    origin: str
    range: str = ""


def _choose_settings(fit_result: FitResult) -> dict[str, _Setting]:
    """Take each uncertain key from the lift, or else from an estimate, or else as assumed."""
    check = fit_result.parameters.check
    settings = {
        key: _Setting(UNCERTAIN_KEYS[key].value, "ASSUMED", json.dumps(UNCERTAIN_KEYS[key].range))
        for key in _list_assumed_keys(fit_result)
    }
    attention = ATTENTION_PER_BASKET_ITEM * fit_result.parameters.activity.mean_basket
    attention = max(round(attention), UNCERTAIN_KEYS["consumers.choice.attention"].value)
    settings["consumers.choice.attention"] = _Setting(float(attention), "ASSUMED")
    estimates = dict(check.get("exposures", {}).get("estimates", {}))
    for name in "price_sensitivity", "substitution":
        if (estimate := check.get(name)) and estimate["fitted"]:
            estimates[f"consumers.choice.{name}"] = estimate["value"], estimate["error"]
    for key, (value, error) in estimates.items():
        entry = f"{{ error = {error:.3g} }}" if error else ""
        settings[key] = _Setting(float(f"{value:.4g}"), "fitted", entry)
    if fit_result.repeats and "consumers.choice.attention" in estimates:
        # The estimates are for items that the consumer had not bought, so those keep their weight.
        settings["consumers.choice.discovery"] = _Setting(0.5, "ASSUMED", "[0.5, 1.0]")
    if lift := check.get("lift"):
        # The lift fixes the size of a gain, which drawing these keys would change again.
        for key in SCALE_KEYS & settings.keys():
            settings[key] = settings[key]._replace(range="")
        for key, value in lift["values"].items():
            settings[key] = _Setting(value, "from --lift")
    return {key: settings[key] for key in UNCERTAIN_KEYS if key in settings}


def _list_assumed_keys(fit_result: FitResult) -> list[str]:
    """Return the keys of `UNCERTAIN_KEYS` that have a range and affect this market."""
    parameters = fit_result.parameters
    dataset = parameters.dataset
    has_clicks = parameters.check.get("exposures", {}).get("has_clicks", False)
    is_used = {
        "taste.selection": dataset.ratings is not None,
        "items.margin": dataset.price is not None and dataset.margin is None,
        "consumers.choice.price_sensitivity": dataset.price is not None,
        "consumers.choice.conversion": has_clicks,
        "consumers.choice.conversion_selectivity": has_clicks,
        "consumers.choice.discovery": fit_result.repeats,
        "consumers.choice.complementarity": parameters.factors.links is not None,
    }
    return [key for key in UNCERTAIN_KEYS if UNCERTAIN_KEYS[key].range and is_used.get(key, True)]


def _format_keys(settings: dict[str, _Setting], table: str) -> str:
    lines = []
    for key, (value, origin, _) in settings.items():
        key_table, _, name = key.rpartition(".")
        if key_table == table:
            comment = f"{origin}: {UNCERTAIN_KEYS[key].meaning}"
            lines.append(f"{name} = {json.dumps(value)}  # {comment}\n")
    return "".join(lines)
