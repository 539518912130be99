import logging

import pytest

from market import progress
from tests.support import SMALL_FLAGS


@pytest.fixture
def log_every_unit(monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_INTERVAL_SECONDS", 0)


@pytest.mark.usefixtures("log_every_unit")
def test_track_progress_logs_logfmt_events(caplog):
    caplog.set_level(logging.INFO, progress.LOGGER.name)
    with progress.track_progress("fit", 2, history="my\x1b shop") as report_progress:
        report_progress(1)
    started, updated, finished = (message.split(" ", 1)[1] for message in caplog.messages)
    assert started == 'event=fit_started history="my\\x1b shop" total=2'
    assert updated.startswith('event=fit_progress history="my\\x1b shop" completed=1 total=2')
    assert finished.startswith("event=fit_finished")


def test_short_command_logs_nothing_by_default(cli):
    assert cli("run", "yamashita2009", *SMALL_FLAGS).err == ""


def test_verbose_command_logs_start_and_end(cli):
    events = cli("--verbose", "run", "yamashita2009", *SMALL_FLAGS).err
    assert "event=run_started" in events
    assert "event=run_finished" in events


@pytest.mark.usefixtures("log_every_unit")
@pytest.mark.parametrize(
    ("arguments", "event"),
    [(["run"], "run_progress"), (["compare", "--seeds", 2], "study_progress")],
)
def test_long_command_logs_progress_to_a_pipe(cli, arguments, event):
    result = cli(*arguments, "yamashita2009", *SMALL_FLAGS)
    assert f"event={event}" in result.err
    assert "_started" not in result.err
    assert "event=" not in result.out
