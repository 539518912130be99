from pathlib import Path

import pytest

import market
from market.cli.options import parse_ranges, parse_seeds, parse_strategies
from tests.support import SMALL_FLAGS, load_small_scenario


@pytest.mark.parametrize(
    "spec",
    [
        "popular",
        "user-cf,neighbors=5",
        "popular+user-cf@ratings=50",
        "diverse,base=mine.py:Mine",
        "lr=0.1/mine.py:Mine,power=2",
    ],
)
def test_spec_is_parsed_whole_with_or_without_a_label(tmp_path, monkeypatch, spec):
    monkeypatch.chdir(tmp_path)
    Path("lr=0.1").mkdir()
    Path("lr=0.1/mine.py").touch()
    assert parse_strategies([spec, f"größe 2={spec}"]) == {0: spec, "größe 2": spec}


@pytest.mark.parametrize(("text", "expected"), [("3", 3), ("2:4", range(2, 5)), ("0:0", range(1))])
def test_seeds_are_a_count_or_an_inclusive_range(text, expected):
    assert parse_seeds(text) == expected


def test_ranges_keep_the_type_of_each_bound():
    assert repr(parse_ranges(["a=-1:5", "b = 1e-3:2"])) == "{'a': (-1, 5), 'b': (0.001, 2)}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare a=random a=popular", "two strategies are called 'a'"),
        ("compare random random=popular", "two strategies are called 'random'"),
        ("compare a=", "a strategy's name is missing"),
        ("compare --seeds 5:", "FIRST:LAST, such as 10 or 10:19, not '5:'"),
        ("compare --seeds 1:2:3", "not '1:2:3'"),
        ("compare --seeds 5:2", "the first seed must not exceed the last, got '5:2'"),
        ("compare --seeds -1:2", "seed must be an integer from 0"),
        ("compare --seeds 0:99999999999999", "seeds must be at most 100,000"),
        ("abtest random popular --seeds x", "not 'x'"),
        ("tune user-cf --param neighbors=5", "NAME=LOW:HIGH"),
        ("tune user-cf --param neighbors=1:5 --param neighbors=2:6", "neighbors has two ranges"),
    ],
)
def test_invalid_argument_is_named(cli, arguments, message):
    command, *rest = arguments.split()
    result = cli(command, "yamashita2009", *rest)
    assert result.code == 2
    assert message in result.err


@pytest.mark.slow
def test_off_policy_study_takes_labels_and_a_seed_range(cli):
    strategies = "logger=random", "best=popular", "popular,explore=0.5"
    flags = *SMALL_FLAGS, "--set", "steps=2", "--seeds", "3:4", "--jobs", 1, "--out", "s"
    assert cli("ope", "yamashita2009", *strategies, *flags).code == 0
    study = market.read_ope("s")
    assert (study.logger, study.targets) == ("logger", ["best", "popular,explore=0.5"])
    assert study.seeds == [3, 4]


@pytest.mark.parametrize("command", ["offline", "ope"])
@pytest.mark.slow
def test_evaluation_of_a_log_shows_labels(cli, command):
    market.run(load_small_scenario(), "random", out="a")
    result = cli(command, "a", "bestsellers=popular", "random")
    first_words = {line.split()[0] for line in result.out.splitlines() if line}
    assert {"bestsellers", "random"} <= first_words
    assert "popular" not in result.out


def test_manifest_in_place_of_its_directory_is_not_mistaken_for_raw_data(cli):
    result = cli("metrics", "my-run/run.json")
    assert (result.code, "give its directory, my-run" in result.err) == (2, True)
