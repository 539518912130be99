"""`fit`: from an imported history to a saved scenario. See docs/guides/fitting.md."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
import polars as pl

from market.config.schema import Scenario
from market.fitting.calibration import FitResult, calibrate_market
from market.fitting.check import FitCheck
from market.fitting.dataset import get_visits, read_dataset
from market.fitting.diagnostics import HELD_OUT_FRACTIONS, Diagnostics, compute_diagnostics
from market.fitting.exposures import Exposures, read_exposures
from market.fitting.history_summary import summarize_history
from market.fitting.level import Growth, fit_level, state_growth
from market.fitting.lift import Lift, calibrate_lift
from market.fitting.response import fit_response, tabulate_estimates, validate_exposures
from market.fitting.scenario_file import build_unsaved_scenario, format_scenario, parse_scenario
from market.fitting.splitting import find_cutoff_step
from market.fitting.thread_map import open_thread_map
from market.fitting.verdict import format_verdict
from market.log.reader import Log, LogLike, read_log
from market.model.fitted.dataset import HOURS_PER_UNIT, InteractionDataset
from market.model.fitted.storage import compute_digest, serialize_arrays, to_arrays
from market.progress import show_progress_bar, track_progress
from market.simulation.runtime import raise_mmap_threshold
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.validation import validate_value

TARGET_RUN_VISITS = 2000
MIN_RUN_STEPS = 10
MAX_RUN_STEPS = 52
MIN_HORIZON_WEEKS = 13  # a market is calibrated for this long, or for its run if that is longer


def fit(
    log: LogLike,
    out: str | Path | None = None,
    *,
    step: str | None = None,
    lift: str | Mapping[str, float] | None = None,
    exposures: LogLike | Iterable[LogLike] = (),
    growth: float | None = None,
) -> Scenario:
    """Fit a market to an imported history, and check it by backtests.

    Args:
        log: The history or its directory. A run's log counts as the history of its sales.
        out: A new `.toml` file for the scenario. Its arrays are saved beside it as `.npz`.
        step: The step length, such as `1d` or `2w`. By default, that of the import.
        lift: A strategy's gain over no slate in a past A/B test, such as `{"popular": 0.02}`.
            The strength of the slate is calibrated to it.
        exposures: One or more logs of what consumers were shown: imported impressions, randomized
            ratings or runs. The response to a slate is estimated from them.
        growth: The growth of visits and sales, such as 0.1, in place of the chosen forecast. It is
            relative to the same period last year, or to the period before in a shorter history.

    Returns:
        The scenario. `fit_check` returns its check.

    Raises:
        InputError: If an argument is invalid, an output file exists, the history is too small or
            too large, or the lift cannot be reproduced.
    """
    scenario_path = Path("shop.toml" if out is None else out)
    arrays_path = Path("shop.npz") if out is None else _choose_arrays_path(scenario_path)
    target_lift = None if lift is None else Lift.from_spec(lift)
    growth = None if growth is None else validate_value("growth", growth, Growth)
    history = read_log(log)
    name = history.manifest.name
    with prefix_errors(name if history is log else log):
        dataset = read_dataset(history, step)
    sources = [exposures] if isinstance(exposures, Log | str | Path) else exposures
    exposure_logs = [_load_exposures(source, dataset) for source in sources]

    n_steps = _choose_run_length(dataset)
    fit_result = _fit_and_check(dataset, exposure_logs, n_steps, name, target_lift, growth)
    fit_result.parameters.check["history"] = summarize_history(history, fit_result.parameters)
    arrays = to_arrays(fit_result.parameters)
    digest = compute_digest(arrays)
    text = format_scenario(fit_result, n_steps, name, arrays=arrays_path.name, digest=digest)
    if out is None:
        return parse_scenario(text, fit_result, name)
    scenario = parse_scenario(text, fit_result, scenario_path.stem, scenario_path.absolute())
    _write_new_files({arrays_path: serialize_arrays(arrays), scenario_path: text.encode()})
    return scenario


def _load_exposures(source: LogLike, dataset: InteractionDataset) -> Exposures:
    log = read_log(source)
    with prefix_errors(f"exposures {log.manifest.name if log is source else source}"):
        exposures = read_exposures(log, dataset)
        validate_exposures(exposures, dataset)
    return exposures


def _fit_and_check(
    dataset: InteractionDataset,
    exposure_logs: list[Exposures],
    n_steps: int,
    name: str,
    lift: Lift | None,
    growth: float | None,
) -> FitResult:
    """Report one unit of progress for each backtest, the final fit and the lift."""
    n_fits = len(HELD_OUT_FRACTIONS) + 1
    horizon = max(n_steps, round(MIN_HORIZON_WEEKS * HOURS_PER_UNIT["w"] / dataset.step_hours))
    level = fit_level(dataset, horizon)
    if growth is not None:
        level = state_growth(dataset, level, growth, n_steps)

    def fit_history(history: InteractionDataset) -> FitResult:
        fit_result = calibrate_market(history, level, horizon)
        return fit_response(fit_result, exposure_logs, n_steps) if exposure_logs else fit_result

    raise_mmap_threshold()
    with _count_progress(name, n_fits + (1 if lift else 0)) as advance:
        # The fits share no state, and mostly run without the GIL.
        with open_thread_map(n_fits, partial(advance, 1)) as map_function:
            final_fits: Iterator[FitResult] = map_function(fit_history, [dataset])
            diagnostics = compute_diagnostics(dataset, level, n_steps, map_function)
            (fit_result,) = final_fits
        check = fit_result.parameters.check
        check.update(_build_check(dataset, diagnostics, tabulate_estimates(check)).to_dict())
        if lift:
            scenario = build_unsaved_scenario(fit_result, n_steps, name)
            check["lift"] = calibrate_lift(scenario, lift, partial(advance, 0))
            advance(1)
    return fit_result


@contextmanager
def _count_progress(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a thread-safe function that adds completed units, and logs and draws their sum."""
    lock = Lock()
    completed = 0
    with (
        track_progress("fit", total, history=name) as log_progress,
        show_progress_bar(name, total) as update_bar,
    ):

        def advance(n_units: int) -> None:
            nonlocal completed
            with lock:
                completed += n_units
                log_progress(completed)
                update_bar(completed)

        yield advance


def _build_check(
    dataset: InteractionDataset, diagnostics: Diagnostics, response: pl.DataFrame
) -> FitCheck:
    verdict = format_verdict(diagnostics.findings)
    price_sensitivity = diagnostics.findings.price_sensitivity
    substitution = diagnostics.findings.substitution
    start_date = None
    if dataset.step:
        unit = "s" if dataset.step.endswith("h") else "D"
        start_date = str(dataset.get_start_times(np.array([1]))[0].astype(f"datetime64[{unit}]"))
    return FitCheck(
        verdict=verdict.text,
        warnings=verdict.warnings,
        grade=diagnostics.findings.grade.value,
        **diagnostics.tables,
        response=response,
        starts=start_date,
        step=dataset.step,
        price_sensitivity=None if price_sensitivity is None else price_sensitivity._asdict(),
        substitution=None if substitution is None else substitution._asdict(),
    )


def _choose_run_length(dataset: InteractionDataset) -> int:
    """Return the steps that have about `TARGET_RUN_VISITS`, in whole weeks if steps are days."""
    cutoff = find_cutoff_step(dataset)
    n_recent_visits = len(get_visits(dataset.select_rows(dataset.steps > cutoff)))
    visit_rate = n_recent_visits / (dataset.last_step - cutoff)
    n_steps = int(np.clip(TARGET_RUN_VISITS / visit_rate, MIN_RUN_STEPS, MAX_RUN_STEPS))
    return 7 * math.ceil(n_steps / 7) if dataset.step == "1d" else n_steps


def _choose_arrays_path(scenario_path: Path) -> Path:
    """Return the path of the `.npz` file. Fail before the fit if either file exists."""
    if scenario_path.suffix.lower() != ".toml":
        raise InputError(f"out must end in .toml, got {scenario_path}")
    arrays_path = scenario_path.with_suffix(".npz")
    for path in scenario_path, arrays_path:
        _reject_existing(path)
    return arrays_path


def _write_new_files(contents: dict[Path, bytes]) -> None:
    """Write all files or none, without overwriting any."""
    try:
        with ExitStack() as rollback:
            for path, content in contents.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    rollback.callback(path.unlink)
                    file.write(content)
            rollback.pop_all()
    except OSError as error:
        _reject_existing(path)
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _reject_existing(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists; choose another name, or remove it") from None
