"""The console format of `recmarket events`."""

import math
import subprocess
import sys

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from structlog.dev import ConsoleRenderer

import market
from market.cli import event_lines
from market.formatting import escape_control_characters
from market.log import events
from market.log.schema import cast_to_schema
from tests.support import load_small_scenario


def render_each_event(log, colors):
    renderer = ConsoleRenderer(12, colors=colors, sort_keys=False)
    converters = {float: lambda number: round(number, 4), str: escape_control_characters}
    return [
        renderer(None, "", {key: converters.get(type(v), str)(v) for key, v in event.items()})
        for event in market.events(log)
    ]


def assert_lines_match_structlog(log, colors=False):
    text = "".join(event_lines.iter_console_lines(log, None, colors=colors))
    assert text.split("\n") == [*render_each_event(log, colors), ""]


@pytest.mark.parametrize("colors", [False, True])
def test_lines_of_a_run_match_structlog(colors, monkeypatch):
    monkeypatch.setattr(events, "BATCH_ROWS", 300)
    monkeypatch.setattr(event_lines, "CHUNK_ROWS", 70)
    assert_lines_match_structlog(market.run(load_small_scenario("storefront"), "popular"), colors)


@pytest.fixture(scope="module")
def manifest():
    return market.run(load_small_scenario(), "popular").manifest


@given(changes=st.lists(st.tuples(st.text(), st.floats() | st.none()), min_size=1))
@example(changes=[("a b", 0.00005), ("\x1b[2J", 1.00115), ("{}", -0.0), ("'\"\n", -1e-9)])
@example(changes=[("", math.nan), ("=", math.inf), ("é", 1e16), ("x", 0.0001), ("x", 0.28125)])
def test_any_text_and_number_match_structlog(manifest, changes):
    rows = pl.DataFrame(changes, {"change": pl.String, "value": pl.Float64}, orient="row")
    rows = cast_to_schema("changes", rows.lazy().with_columns(step=1))
    assert_lines_match_structlog(market.Log(manifest, None, {"changes": [rows]}))


@pytest.mark.parametrize("output_format", ["console", "json"])
def test_closed_pipe_prints_no_error(tmp_path, output_format):
    market.run("yamashita2009", "random", out=tmp_path)
    command = [sys.executable, "-m", "market", "events", tmp_path, "--format", output_format]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"switch" in process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
