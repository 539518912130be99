"""Interruptions, I/O errors, corrupt files and untrusted input."""

import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import market
from market.log import writer
from market.log.reader import IncompleteLog
from strategies import Random
from tests.support import SMALL_FLAGS, assert_same_events, load_small_scenario, wait_until

BLOCKING_PLUGIN = """
import os, time, strategies
import market.log.writer

market.log.writer.FLUSH_SECONDS = {flush}

class Blocking(strategies.Random):
    "Waits in step 4 for as long as the file `wait` exists."
    def score(self, history, consumers, rng):
        while len(history) == 90 and os.path.exists("wait"):
            open("waiting", "w").close()
            time.sleep(0.02)
        return super().score(history, consumers, rng)
"""
RUN_ARGUMENTS = "run", "yamashita2009", *SMALL_FLAGS, "--out", "a"
STUDY_ARGUMENTS = (
    "compare",
    "yamashita2009",
    "random",
    "blocking.py:Blocking",
    *SMALL_FLAGS,
    "--seeds",
    "2",
    "--jobs",
    "1",
    "--out",
    "s",
)


@pytest.fixture
def start_blocked_command(cli, monkeypatch):
    """Return a function that starts a command in a subprocess and waits until it blocks."""
    monkeypatch.setattr(writer, "FLUSH_SECONDS", writer.FLUSH_SECONDS)  # the file sets it
    processes = []

    def start(*arguments, flush=60):
        Path("blocking.py").write_text(BLOCKING_PLUGIN.format(flush=flush))
        Path("wait").touch()
        command = [sys.executable, "-m", "market", *arguments]
        # A shell that runs the tests in the background has them ignore Ctrl-C.
        restore_sigint = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
        processes.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint)
        )
        wait_until(Path("waiting").exists)
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("signal_number", "flush", "code"),
    [(signal.SIGKILL, 0, -9), (signal.SIGINT, 60, 130), (signal.SIGTERM, 60, 130)],
)
@pytest.mark.slow
def test_interrupted_run_keeps_its_finished_steps(
    cli, start_blocked_command, signal_number, flush, code
):
    process = start_blocked_command(
        *RUN_ARGUMENTS, "--strategy", "blocking.py:Blocking", flush=flush
    )
    assert "is not an empty directory" in cli(*RUN_ARGUMENTS).err
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == code

    with pytest.warns(IncompleteLog, match="3 of 6 steps"):
        log = market.read_log("a")
    assert log.purchases.equals(market.run(load_small_scenario(), "random").purchases.head(90))
    result = cli("metrics", "a")
    assert len(result.out.splitlines()) == 1 + 3
    assert "run it again" in result.err


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_interrupted_study_resumes_with_the_unfinished_runs(
    cli, start_blocked_command, signal_number
):
    process = start_blocked_command(*STUDY_ARGUMENTS)
    assert "another command is working in s" in cli(*STUDY_ARGUMENTS).err
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=60)[1]
    assert "Traceback" not in stderr
    assert signal_number == signal.SIGKILL or stderr.strip().count("\n") == 0 < stderr.count(
        "Interrupted"
    )
    wait_until(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))
    assert "has not finished; repeat its command with --resume" in cli("report", "s").err

    finished = {path: path.stat().st_mtime_ns for path in Path("s/runs").glob("*/run.json")}
    Path("wait").unlink()
    result = cli(*STUDY_ARGUMENTS, "--resume")
    assert (result.code, len(finished)) == (0, 1)
    assert "Runs reused from s: 1" in result.err
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in finished.items())
    study = market.read_study("s")
    assert (study.by_step("random") == study.by_step("blocking.py:Blocking")).all()


def test_full_disk_leaves_whole_steps(cli, monkeypatch):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        if path.parent.name == "purchases" and "000003" in path.name:
            write_bytes(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(writer, "FLUSH_SECONDS", -1)
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    result = cli(*RUN_ARGUMENTS)
    assert result.code == 1
    assert "No space left on device; free some space or choose another directory" in result.err
    with pytest.warns(IncompleteLog, match="2 of 6 steps"):
        assert_same_events(market.read_log("a"), market.run(load_small_scenario()), through=2)
    assert not list(Path("a").rglob("*.tmp"))


@pytest.mark.parametrize(
    "command", [("run", "yamashita2009"), ("compare", "yamashita2009", "random")]
)
def test_unwritable_or_occupied_directory_is_rejected(cli, command):
    Path("notes.txt").write_text("mine")
    for out, message in ("notes.txt/a", "cannot write to"), (".", "is not an empty directory"):
        result = cli(*command, *SMALL_FLAGS, "--out", out)
        assert (result.code, message in result.err, "choose another directory" in result.err) == (
            2,
            True,
            True,
        )
    assert [path.name for path in Path().iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("command", ["metrics", "events", "report", "verify"])
@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        (
            "purchases/000000.parquet",
            lambda path: path.unlink(),
            "is missing; copy the directory again",
        ),
        (
            "purchases/000000.parquet",
            lambda path: path.write_bytes(path.read_bytes()[:-9]),
            "is damaged",
        ),
        ("run.json", lambda path: path.write_text(path.read_text()[:50]), "is damaged"),
        ("run.json", lambda path: path.write_text('{"format": 99}'), "upgrade recmarket"),
        ("run.json", lambda path: path.unlink(), "not a log directory"),
    ],
)
def test_corrupt_log_is_rejected(cli, command, file, corrupt, message):
    market.run(load_small_scenario(), out="a")
    corrupt(Path("a", file))
    result = cli(command, "a")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize(
    "line",
    [
        'objective = "payload.py:X"',
        'site.strategy = "payload.py:X"',
        'site.strategy = "random+payload:X@2"',
        'site.strategy = "diverse,base=payload.py:X"',
        'site.arms.A.strategy = "payload.py:X"',
        'strategies."payload.py:X" = {}',
        'taste.kind = "payload.py:X"',
        'dynamics."payload:X" = {}',
        'sensitivity."site.strategy" = ["payload.py:X"]',
    ],
)
def test_scenario_cannot_import_code(cli, line):
    Path("payload.py").write_text("open('executed', 'w')\nX = None")
    Path("untrusted.toml").write_text(f"steps = 2\nitems.count = 5\nconsumers.count = 5\n{line}")
    assert cli("compare", "untrusted.toml", "--seeds", 1).code == 2
    assert not Path("executed").exists()


@pytest.mark.slow
def test_manifest_cannot_import_code(cli):
    Path("payload.py").write_text("open('executed', 'w')\nX = None")
    market.run(load_small_scenario(), "random", out="a")
    manifest = json.loads(Path("a/run.json").read_text())
    manifest["objective"] = manifest["strategies"][0]["label"] = "payload.py:X"
    Path("a/run.json").write_text(json.dumps(manifest))
    assert [cli(command, "a").code for command in ("metrics", "report", "verify")] == [0, 0, 2]
    assert not Path("executed").exists()


@pytest.mark.parametrize("field", ["objective", "asked", "facts", "cells"])
@pytest.mark.slow
def test_saved_study_cannot_import_code(cli, field):
    Path("marker.py").write_text("open('ran', 'w').close()\ndef f(log): pass")
    market.compare(load_small_scenario(), "random", seeds=1, out="s", report=False)
    definition = json.loads(Path("s/study.json").read_text())
    code = "marker.py:f"
    definition |= {
        "objective": {"objective": code},
        "asked": {"details": definition["details"] | {"asked": [code]}},
        "facts": {"facts": definition["facts"] | {code: definition["facts"]["utility"]}},
        "cells": {"cells": [code]},
    }[field]
    Path("s/study.json").write_text(json.dumps(definition))
    result = cli("report", "s")
    assert (result.code, "is damaged" in result.err, Path("ran").exists()) == (2, True, False)


def test_verify_repeats_a_scripted_run(cli):
    simulation = market.Simulation(
        load_small_scenario("umeda2009-4"), "random+popular@5", seed=3, out="a"
    )
    simulation.run(until=2)
    simulation.switch("user-cf,neighbors=2")
    simulation.run()
    result = cli("verify", "a")
    assert (result.code, result.out) == (0, "The events are identical.\n")


def test_verify_reports_the_first_difference_and_the_changes(cli):
    market.run(load_small_scenario(), "random+popular@4", out="a")
    manifest = json.loads(Path("a/run.json").read_text())
    manifest["scenario"]["strategies"]["popular"]["by"] = "count"
    manifest["versions"]["numpy"] = "1.0"
    Path("a/run.json").write_text(json.dumps(manifest))
    result = cli("verify", "a")
    assert result.code == 1
    assert "first differ at step 4, in impressions" in result.out
    assert "numpy 1.0 -> " in result.out
    assert "popular.by rating -> count" in result.out


def test_verify_requires_custom_components_again():
    def noop(world, outcome, draws):
        pass

    log = market.run(load_small_scenario(dynamics__noop=noop), Random)
    with pytest.raises(market.InputError, match=r"dynamics\.noop: .* passed in again"):
        market.verify(log, Random)
    with pytest.raises(market.InputError, match="pass the strategy again"):
        market.verify(log, values={"dynamics.noop": noop})
    assert market.verify(log, Random, values={"dynamics.noop": noop})
