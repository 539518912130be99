import io
import logging
import os
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from market.cli.main import main
from market.progress import LOGGER, PROGRESS_LOGGER

# `make test` selects quick. HYPOTHESIS_PROFILE=thorough searches longer, from a new seed each time.
COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=10, derandomize=True, **COMMON_SETTINGS)
settings.register_profile("standard", max_examples=40, derandomize=True, **COMMON_SETTINGS)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **COMMON_SETTINGS)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "standard"))


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Return a function that runs `recmarket` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(*arguments):
        out = io.StringIO()
        err = io.StringIO()
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            warnings.catch_warnings(),
            pytest.raises(SystemExit) as exit,
        ):
            main([str(argument) for argument in arguments])
        return SimpleNamespace(code=exit.value.code, out=out.getvalue(), err=err.getvalue())

    yield run_command
    LOGGER.handlers.clear()  # the command's handler writes to a stream of this test
    for logger in LOGGER, PROGRESS_LOGGER:
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a one-module distribution with entry points on sys.path."""

    def install_distribution(name, source, entry_points):
        site = tmp_path / f"site-{name}"
        info = site / f"{name}-1.0.dist-info"
        info.mkdir(parents=True)
        (site / f"{name}.py").write_text(source)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        monkeypatch.syspath_prepend(site)
        return site

    return install_distribution
