"""The manual omits no public name, scenario key, metric, strategy or option."""

import inspect
import re
import runpy
from importlib import import_module

import attrs
import pytest
import typer

from market.cli.main import app
from market.config.serialization import KIND_BY_CLASS, SCHEMA_CLASSES
from market.log.schema import TABLES
from market.measures.breakdowns import BREAKDOWNS
from market.measures.registry import BUILTIN_METRICS
from strategies.registry import STRATEGIES
from tests.support import ROOT

DOCS_DIRECTORY = ROOT / "docs"
ROOT_COMMAND = typer.main.get_command(app)
STUDY_COMMANDS = "compare", "tune", "abtest", "ope", "reproduce"


def read_pages(*pages):
    return "\n".join((DOCS_DIRECTORY / f"{page}.md").read_text() for page in pages)


def read_command_section(title):
    """Return the text under the heading that lists `title`, up to the next heading."""
    parts = re.split("^#+ (.*)\n", read_pages("reference/commands"), flags=re.MULTILINE)
    sections = zip(parts[1::2], parts[2::2], strict=True)
    [text] = [text for heading, text in sections if title in heading.split(", ")]
    return text


def find_missing_names(names, text):
    """Return the names that `text` does not have in backticks, outside code blocks."""
    names = set(names)
    assert names
    spans = re.findall("`([^`\n]+)`", re.sub("(?ms)^```.*?^```$", "", text))
    return sorted(names - set(re.findall(r"[\w-]+", " ".join(spans))))


def get_long_options(command):
    options = (name for param in command.params for name in (*param.opts, *param.secondary_opts))
    return {option for option in options if option.startswith("--")}


def test_api_reference_is_up_to_date_and_has_every_public_name():
    generator = runpy.run_path(DOCS_DIRECTORY / "generate_api.py")
    page = read_pages("reference/api")
    assert page == generator["generate_page"](), "run `python docs/generate_api.py`"
    documented = set(re.findall(r"(?m)^(?:- `|### |## market\.)(\w+)", page))
    for module in generator["MODULES"]:
        assert set(import_module(module).__all__) <= documented


@pytest.mark.parametrize("cls", sorted(SCHEMA_CLASSES, key=str), ids=lambda cls: cls.__name__)
def test_manual_has_every_scenario_key(cls):
    keys = [field.alias for field in attrs.fields(cls) if field.init and field.eq]
    keys += [KIND_BY_CLASS[cls]] if cls in KIND_BY_CLASS else []
    guides = "guides/dynamics", "guides/sellers", "guides/abtest", "guides/fitting"
    assert find_missing_names(keys, read_pages("reference/scenario-keys", *guides)) == []


def test_manual_has_every_metric_and_breakdown():
    names = [*BUILTIN_METRICS, *BREAKDOWNS]
    assert find_missing_names(names, read_pages("reference/metrics")) == []


def test_manual_has_every_log_column():
    columns = [column for table in TABLES.values() for column in table]
    assert find_missing_names([*TABLES, *columns], read_pages("reference/log")) == []


@pytest.mark.parametrize(("name", "cls"), STRATEGIES.load_builtins().items())
def test_manual_has_every_strategy_and_parameter(name, cls):
    names = [name, *inspect.signature(cls).parameters]
    assert find_missing_names(names, read_pages("guides/strategies")) == []


@pytest.mark.parametrize("name", ROOT_COMMAND.commands)
def test_manual_has_every_command_and_exactly_its_options(name):
    text = read_command_section(name)
    if name in STUDY_COMMANDS:
        text += read_command_section("Studies")
    assert find_missing_names([name], text) == []
    assert set(re.findall(r"`(--[\w-]+)", text)) == get_long_options(ROOT_COMMAND.commands[name])


def test_manual_has_every_global_option():
    options = get_long_options(ROOT_COMMAND)
    assert find_missing_names(options, read_command_section("Commands")) == []
