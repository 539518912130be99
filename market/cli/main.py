"""The entry point of `recmarket`: its commands, logging and exit codes."""

import atexit
import gc
import io
import logging
import signal
import sys
import traceback
import warnings
from typing import Annotated, Any, NoReturn

import typer

from market.cli import analysis, experiments, fitting, importing, simulation
from market.progress import LOGGER, PROGRESS_LOGGER
from strategies._utils.errors import InputError, RunError
from strategies._utils.plugins import list_external_frames

COMMANDS: dict[str, Any] = {
    "run": simulation.run_scenario,
    "metrics": analysis.print_metrics,
    "events": analysis.print_events,
    "compare": experiments.compare_strategies,
    "tune": experiments.tune_strategy,
    "abtest": experiments.run_ab_test,
    "reproduce": experiments.reproduce_papers,
    "report": analysis.write_report,
    "verify": simulation.verify_run,
    "strategies": simulation.list_strategies,
    "scenarios": simulation.list_scenarios,
    "check": simulation.check_strategy,
    "import": importing.import_files,
    "fit": fitting.fit_market,
    "validate": fitting.validate_market,
    "slates": analysis.print_slates,
    "offline": analysis.score_offline,
    "ope": experiments.estimate_off_policy,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("recmarket", version("recmarket"))
        raise typer.Exit


@app.callback()
def configure_logging(
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every log event.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Simulate the loop in which recommendations shape the data that they learn from."""
    LOGGER.handlers = [logging.StreamHandler()]
    LOGGER.setLevel(logging.INFO if verbose else logging.WARNING)
    # A terminal has progress bars, and a file or a pipe gets progress events instead.
    PROGRESS_LOGGER.setLevel(logging.NOTSET if sys.stderr.isatty() else logging.INFO)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Exit with 2 on bad input, 1 when a run fails, and 130 on Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _configure_encoding()
    gc.set_threshold(100_000)  # importing and compiling create many objects and little garbage
    atexit.register(gc.freeze)  # so that the final collection skips them
    warnings.showwarning = _print_warning
    try:
        app(arguments, prog_name="recmarket")
    except InputError as error:
        _exit_with_error(error, 2)
    except RunError as error:
        if error.__cause__:  # so that a plugin's author sees their own line
            sys.stderr.writelines(traceback.format_list(list_external_frames(error.__cause__)))
        _exit_with_error(error, 1)
    except OSError as error:
        _exit_with_error(error, 1)
    except MemoryError:  # within a run, it becomes a RunError that names the key to lower
        _exit_with_error(RunError("out of memory; give the command less data, or more memory"), 1)


def _configure_encoding() -> None:
    """Write UTF-8 to files and pipes. A terminal keeps its encoding, with backslash escapes."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def _exit_with_error(error: Exception, exit_code: int) -> NoReturn:
    print("error:", error, file=sys.stderr)
    for note in getattr(error, "__notes__", ()):
        print(note, file=sys.stderr)
    sys.exit(exit_code)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print("warning:", message, file=sys.stderr)
