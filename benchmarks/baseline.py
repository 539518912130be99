"""This checkout against an earlier revision. Runs from Python have one thread.

`BASELINE_ENV` names the virtual environment in which the earlier revision is installed.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurement import (
    BIN_DIRECTORY,
    Overrides,
    format_set_options,
    get_thread_environment,
    measure_command,
    print_header,
    print_row,
)
from benchmarks.ratios import ALL_CONSUMERS_SERVED
from benchmarks.scale import BLOCKBUSTERS, make_size_overrides


class Case(NamedTuple):
    scenario: str
    strategy: str
    overrides: Overrides
    repeats: int = 1


FEW_VISITORS = make_size_overrides(3000, 1500, 1000) | {"consumers.purchase_probability": 0.001}
RUN_CASES = {
    "`user-cf`, blockbusters, 100,000 x 10,000": Case(
        "umeda2009-2", "user-cf", make_size_overrides(100_000, 10_000) | BLOCKBUSTERS
    ),
    "`ease`, 3 visitors a step, purchases": Case("umeda2009-2", "ease", FEW_VISITORS),
    "`ease`, 3 visitors a step, ratings": Case("yamashita2009", "ease", FEW_VISITORS),
    "`user-cf`, 3 visitors a step": Case("umeda2009-2", "user-cf", FEW_VISITORS, repeats=5),
    "`item-cf`, 3 visitors a step": Case("umeda2009-2", "item-cf", FEW_VISITORS, repeats=5),
    "`yamashita2009`, `user-cf`": Case("yamashita2009", "user-cf", {}, repeats=5),
    "`yamashita2009`, `item-cf`": Case("yamashita2009", "item-cf", {}, repeats=5),
    "`umeda2009-2`, `user-cf`, everyone served": Case(
        "umeda2009-2", "user-cf", ALL_CONSUMERS_SERVED, repeats=5
    ),
}
LOG_COMMANDS = {
    "metrics --by item": FEW_VISITORS,
    "events --format json": make_size_overrides(30_000, 3000, 30),
    "events --format console": make_size_overrides(30_000, 3000, 30),
}
FIRST_STUDY = "compare umeda2009-4 popular user-cf item-cf --seeds 3 --out my-study"
REPRODUCTION = "reproduce yamashita2009 --seeds 1"
# It runs in the baseline's environment too, so it uses only public names.
TIMING_SCRIPT = """
import json, sys, tempfile, time
import market

scenario, strategy, overrides, repeats = json.loads(sys.argv[1])

def time_run(overrides):
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        market.run(scenario, strategy, seed=7, values=overrides, out=directory)
        return time.perf_counter() - start_time

time_run(overrides | {"steps": 5})  # imports and compiles
print(min(time_run(overrides) for _ in range(repeats)))
"""


def main() -> None:
    baseline_environment = Path(os.environ.get("BASELINE_ENV", ".venv/baseline")).absolute()
    bin_directories = [baseline_environment / "bin", BIN_DIRECTORY]
    compare = partial(print_comparison, bin_directories)
    print_header("Work", "Earlier", "Now", "Times as fast")
    for name, case in RUN_CASES.items():
        compare(name, partial(time_run, case), rounds=1 if case.repeats == 1 else 3)
    compare(
        "`run yamashita2009`, the very first time", partial(time_cold_command, "run yamashita2009")
    )
    compare("`run yamashita2009`, warm", partial(time_command, "run yamashita2009"), rounds=7)
    compare("The README's study, the very first time", partial(time_cold_command, FIRST_STUDY))
    compare(f"`{REPRODUCTION}`", partial(time_command, REPRODUCTION), rounds=2)
    for command, overrides in LOG_COMMANDS.items():
        with tempfile.TemporaryDirectory() as directory:
            logs = {path: Path(directory, str(index)) for index, path in enumerate(bin_directories)}
            for bin_directory, log in logs.items():
                options = [*format_set_options(overrides), "--out", log]
                measure_command("run", "umeda2009-2", *options, bin_directory=bin_directory)
            compare(f"`{command}`", partial(time_log_command, command, logs))


def print_comparison(
    bin_directories: list[Path], name: str, measure: Callable[[Path], float], rounds: int = 3
) -> None:
    """Print the best time of each revision. They alternate, so that load affects both equally."""
    durations = [[measure(path) for path in bin_directories] for _ in range(rounds)]
    baseline, current = map(min, zip(*durations, strict=True))
    print_row(name, f"{baseline:.3g} s", f"{current:.3g} s", f"{baseline / current:.1f}")


def time_run(case: Case, bin_directory: Path) -> float:
    command = [bin_directory / "python", "-c", TIMING_SCRIPT, json.dumps(case)]
    environment = os.environ | get_thread_environment(1)
    with tempfile.TemporaryDirectory() as directory:  # so that neither imports this checkout
        return float(subprocess.check_output(command, cwd=directory, env=environment))


def time_cold_command(command: str, bin_directory: Path) -> float:
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"NUMBA_CACHE_DIR": cache_directory}
        return measure_command(
            *command.split(), environment=environment, bin_directory=bin_directory
        ).seconds


def time_command(command: str, bin_directory: Path) -> float:
    return measure_command(*command.split(), bin_directory=bin_directory).seconds


def time_log_command(command: str, logs: dict[Path, Path], bin_directory: Path) -> float:
    arguments = [*command.split(), logs[bin_directory]]
    return measure_command(*arguments, bin_directory=bin_directory).seconds
