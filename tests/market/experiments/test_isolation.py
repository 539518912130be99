"""A study runs the user's code as it is now, in isolation, and reuses only what it can trust."""

import errno
import importlib
import json
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest

import market
import market.progress
from market.experiments.execution.isolation import call_isolated
from market.experiments.execution.serialization import deserialize_job, serialize_job
from market.experiments.result import get_result
from market.simulation.run_config import build_run_config
from strategies import Diverse, Popular, Scorer
from tests.support import (
    SMALL_FLAGS,
    assert_same_events,
    load_small_scenario,
    make_history,
    make_rng,
)

pytestmark = pytest.mark.slow

SCENARIO = load_small_scenario(steps=2)
ENTRY_POINT = "[recmarket.strategies]\nmine = mymod:Mine"
PLUGIN = """
import functools, glob, importlib, os, sqlite3
import numpy as np
from strategies import Scorer
{header}

class Mine(Scorer):
    sign = 1
    cache = {{}}

    def __init__(self, power=1):
        super().__init__()
        self.power = power

    @functools.cached_property
    def scale(self):
        return 2

    def score(self, history, consumers, rng):
        return ({sign}) * self.scale * np.arange(history.n_items)
"""
FIRST_INSTANCE_SIGN = "1 if Mine.cache.setdefault(0, self) is self else -1"


@pytest.fixture(autouse=True)
def use_temporary_directory(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helper", "mymod", "mypackage"):
            del sys.modules[name]


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    importlib.invalidate_caches()


def write_plugin(path, sign, header=""):
    """Write the strategy `Mine`, whose scores are the item ids times the expression `sign`."""
    write_file(path, PLUGIN.format(header=header, sign=sign))


def get_sign(log):
    return {39: 1, 0: -1}[log.purchases["item"][0]]


def run_study(strategies, seeds=1, **options):
    study = market.compare(SCENARIO, strategies, seeds=seeds, out="s", report=False, **options)
    assert not study.failures
    return study


def run_signs(*strategies, seeds=1, **options):
    """Return the sign that each run of a study used, and the number of reused runs."""
    labeled = {f"strategy{index}": strategy for index, strategy in enumerate(strategies)}
    study = run_study(labeled, seeds, **options)
    signs = [get_sign(study.log(label, seed)) for label in labeled for seed in range(seeds)]
    return signs, study.reused


# Copying the user's code


@pytest.mark.parametrize(
    ("header", "sign"),
    [
        ("import helper", "helper.SIGN"),
        ("", "__import__('helper').SIGN"),
        ("from helper import SIGN", "__import__('helper').SIGN"),
    ],
)
def test_plugin_files_import_separate_helpers_of_same_name(header, sign):
    for directory, value in ("old", 1), ("new", -1):
        write_plugin(f"{directory}/mine.py", sign, header)
        write_file(f"{directory}/helper.py", f"SIGN = {value}")
    specs = "old/mine.py:Mine", "new/mine.py:Mine"
    assert [get_sign(market.run(SCENARIO, spec)) for spec in specs] == [1, -1]
    assert run_signs(*specs) == ([1, -1], 0)


def test_plugin_file_does_not_replace_script_module_of_same_name():
    write_file("helper.py", "SIGN = 1")
    helper = importlib.import_module("helper")
    write_file("other/helper.py", "SIGN = -1")
    write_plugin("other/mine.py", "helper.SIGN", "import helper")
    assert run_signs("other/mine.py:Mine") == ([-1], 0)
    assert sys.modules["helper"] is helper


def test_values_set_by_script_reach_workers():
    header = "SIGN = 1\n@functools.cache\ndef get_sign(): return SIGN\ndef f(): pass"
    write_plugin("mymod.py", "get_sign() * self.sign * getattr(f, 'sign', 1)", header)
    mymod = importlib.import_module("mymod")
    assert run_signs(mymod.Mine) == ([1], 0)
    mymod.SIGN = -1
    assert_same_events(
        run_study("mymod:Mine").log("mymod:Mine"), market.run(SCENARIO, "mymod:Mine")
    )
    assert run_signs("mymod:Mine") == ([-1], 0)
    mymod.Mine.sign = -1
    assert run_signs(mymod.Mine) == ([1], 0)
    mymod.f.sign = -1
    assert run_signs(mymod.Mine) == ([-1], 0)


@pytest.mark.parametrize(
    ("header", "sign"), [("import helper", "helper.SIGN"), ("", "__import__('helper').SIGN")]
)
def test_helper_imported_by_script_keeps_its_values_until_edited(header, sign):
    write_file("helper.py", "SIGN = 1")
    write_plugin("mine.py", sign, header)
    importlib.import_module("helper").SIGN = -1
    assert run_signs("mine.py:Mine") == ([-1], 0)
    write_file("helper.py", "SIGN = +1")
    assert run_signs("mine.py:Mine") == ([1], 0)


def test_package_with_circular_and_deferred_imports_is_copied():
    write_file("mypackage/__init__.py", "")
    write_file("mypackage/settings.py", "SIGN = 1")
    header = "import mypackage\ndef get_sign():\n    from .settings import SIGN\n    return SIGN"
    write_plugin("mypackage/model.py", "get_sign() * bool(mypackage.model)", header)
    importlib.import_module("mypackage.settings").SIGN = -1
    assert run_signs("mypackage.model:Mine") == ([-1], 0)


@pytest.mark.parametrize("statement", ["from . import settings", "from mypackage import settings"])
def test_submodule_imported_in_function_is_copied(statement):
    write_file("mypackage/__init__.py", "")
    write_file("mypackage/settings.py", "SIGN = 1")
    header = f"def get_sign():\n    {statement}\n    return settings.SIGN"
    write_plugin("mypackage/model.py", "get_sign()", header)
    importlib.import_module("mypackage.settings").SIGN = -1
    assert run_signs("mypackage.model:Mine") == ([-1], 0)


def test_unrelated_module_named_like_an_attribute_is_not_copied():
    write_file("mypackage/__init__.py", "")
    write_file("mypackage/sign.py", "import threading\nSTATE = [threading.local()]")
    importlib.import_module("mypackage.sign")
    write_plugin("mine.py", "self.sign")
    assert run_signs("mine.py:Mine") == ([1], 0)


@pytest.mark.parametrize("spec", ["mine", "diverse,base=mine,weight=0"])
def test_installed_plugin_is_copied_with_its_state(install, tmp_path, monkeypatch, spec):
    site = install("mymod", PLUGIN.format(header="", sign="self.sign"), ENTRY_POINT)
    monkeypatch.syspath_prepend(site.rename(tmp_path / "site-packages"))
    importlib.import_module("mymod").Mine.sign = -1
    assert run_signs(spec) == ([-1], 0)


def test_plugin_may_be_installed_outside_site_packages(install):
    install("mymod", PLUGIN.format(header="", sign="self.sign"), ENTRY_POINT)
    assert run_signs("mine") == ([1], 0)


def test_helper_functions_and_importer_share_one_namespace():
    write_file("helper.py", "SIGN = 1\ndef get_sign(): return SIGN")
    write_plugin("mine.py", "setattr(helper, 'SIGN', -1) or helper.get_sign()", "import helper")
    assert run_signs("mine.py:Mine") == ([-1], 0)


def test_unpicklable_global_of_plugin_is_created_again(install):
    header = "DB = sqlite3.connect('')"
    sign = "DB.execute('select -1').fetchone()[0]"
    write_plugin("mine.py", sign, header)
    install("mymod", PLUGIN.format(header=header, sign=sign), ENTRY_POINT)
    assert run_signs("mine.py:Mine", "mine") == ([-1, -1], 0)


def test_unpicklable_global_of_script_module_is_error_if_used():
    write_file("helper.py", "import sqlite3\nSIGN = -1\nDB = sqlite3.connect('')")
    importlib.import_module("helper")
    write_plugin("mine.py", "helper.SIGN", "import helper")
    assert run_signs("mine.py:Mine") == ([-1], 0)
    write_plugin("mine.py", "helper.DB.total_changes", "import helper")
    with pytest.raises(market.RunError, match=r"global helper\.DB cannot be sent to a worker"):
        run_study("mine.py:Mine")


def test_unpicklable_global_set_by_script_in_installed_plugin_is_error(install):
    install("mymod", PLUGIN.format(header="DB = None", sign="1 if DB else -1"), ENTRY_POINT)
    mymod = importlib.import_module("mymod")
    mymod.DB = mymod.sqlite3.connect("")
    with pytest.raises(market.InputError, match="mymod:DB cannot be sent to a worker"):
        run_study("mine")


def test_windows_path_opens_on_any_worker():
    payload = serialize_job(PureWindowsPath("data\\weights.npy"))
    assert b"Windows" not in payload
    with deserialize_job(payload) as path:
        assert path == Path("data/weights.npy")


# Isolation


@pytest.mark.parametrize(
    ("header", "sign"),
    [
        ("", FIRST_INSTANCE_SIGN),
        ("STATE = {}", "1 if STATE.setdefault(0, self) is self else -1"),
        (
            "def claim_class(self):\n"
            "    Mine.owner = getattr(Mine, 'owner', self)\n"
            "    return Mine.owner",
            "1 if claim_class(self) is self else -1",
        ),
    ],
    ids=["class attribute", "global", "new class attribute"],
)
@pytest.mark.parametrize("spec", ["mymod:Mine", "mymod.py:Mine"])
def test_runs_and_arms_share_no_state(header, sign, spec):
    write_plugin("mymod.py", sign, header)
    assert run_signs(spec, seeds=3, jobs=1) == ([1, 1, 1], 0)
    test = market.abtest(
        SCENARIO, spec, f"{spec},power=2", splits=[0.5], seeds=1, out="t", report=False
    )
    split_log = market.read_log(Path("t", get_result(test).runs[2].directory))
    assert set(split_log.purchases["item"]) == {38, 39}


def test_arms_share_no_state_of_script_class():
    script = """
import market
from market.experiments.result import get_result
overrides = {"steps": 2, "items.count": 40}
options = dict(values=overrides, splits=[0.5], seeds=1, out="t", report=False)
test = market.abtest("yamashita2009", Mine(1), Mine(2), **options)
log = market.read_log("t/" + get_result(test).runs[2].directory)
print(sorted(set(log.purchases["item"])), Mine.cache)
"""
    source = PLUGIN.format(header="", sign=FIRST_INSTANCE_SIGN) + script
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[38, 39] {}\n"


def test_call_isolated_leaves_class_unchanged():
    write_plugin("mymod.py", FIRST_INSTANCE_SIGN)
    strategy_class = importlib.import_module("mymod").Mine
    attributes = dict(vars(strategy_class))
    config = build_run_config(SCENARIO, strategy_class)
    assert get_sign(call_isolated(lambda copy: market.Simulation(copy).run(), config)) == 1
    assert strategy_class.cache == {}
    assert dict(vars(strategy_class)) == attributes


def test_worker_has_one_thread(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "4")
    write_plugin("mine.py", "1 if numba.config.NUMBA_NUM_THREADS == 1 else -1", "import numba")
    assert run_signs("mine.py:Mine") == ([1], 0)


def test_cached_kernel_survives_directory_rename():
    write_file("a/mine.py", "import numba\n@numba.njit(cache=True)\ndef get_one(): return 1")
    script = (
        "from strategies._utils.plugins import load_code_reference\n"
        "print(load_code_reference('{}/mine.py:get_one')())"
    )
    for directory in "a", "b":
        Path("a").rename(directory)
        command = [sys.executable, "-c", script.format(directory)]
        assert subprocess.check_output(command, text=True) == "1\n"


# Reuse

READ_IN_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
def read_sign():
    with ThreadPoolExecutor() as pool:
        return int(pool.submit(Path("sign.txt").read_text).result())
"""


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    ("file", "template", "header", "sign"),
    [
        ("helper.py", "SIGN = {}", "import helper", "helper.SIGN"),
        ("helper.py", "SIGN = {}", "", "importlib.import_module('helper').SIGN"),
        ("sign.txt", "{}", "", "int(open('sign.txt').read())"),
        ("sign.csv", "sign\n{}", "import polars", "int(polars.read_csv('sign.csv').item())"),
        ("sign.txt", "{}", READ_IN_THREAD, "read_sign()"),
        ("sign.txt", "{}", "SIGN = int(open('sign.txt').read())", "SIGN"),
        ("sign.txt", "{}", "import helper", "helper.SIGN"),
    ],
    ids=["helper", "deferred helper", "open", "polars", "thread", "on import", "helper on import"],
)
def test_edited_input_takes_effect(file, template, header, sign, fresh):
    write_file("helper.py", "SIGN = int(open('sign.txt').read())")
    write_plugin("mine.py", sign, header)
    for value in 1, -1:
        write_file(file, template.format(f"{value:+}"))
        assert run_signs("mine.py:Mine", fresh=fresh) == ([value], 0)


def test_new_checkpoint_in_glob_takes_effect():
    write_plugin("mine.py", "int(open(max(glob.glob('checkpoint*'))).read())")
    for name, value in ("checkpoint1", 1), ("checkpoint2", -1):
        write_file(name, str(value))
        assert run_signs("mine.py:Mine") == ([value], 0)


def test_workers_see_current_environment(monkeypatch):
    write_plugin("mine.py", "int(os.getenv('SIGN', 1))")
    monkeypatch.setenv("SIGN", "-1")
    assert run_signs("mine.py:Mine") == ([-1], 0)
    monkeypatch.delenv("SIGN")
    assert run_signs("mine.py:Mine") == ([1], 0)


def test_resume_reuses_user_code_with_same_name_and_parameters():
    write_plugin("mine.py", "1")
    assert run_signs("mine.py:Mine") == ([1], 0)
    write_plugin("mine.py", "-1")
    assert run_signs("mine.py:Mine", "mine.py:Mine,power=2", resume=True) == ([1, -1], 1)
    assert run_signs("mine.py:Mine") == ([-1], 0)


def test_resume_does_not_reuse_run_that_interrupted_study_was_replacing():
    write_plugin("mine.py", "1")
    assert run_signs("mine.py:Mine", seeds=2) == ([1, 1], 0)
    write_plugin("mine.py", "int(open('sign.txt').read())")
    with pytest.raises(market.RunError, match="every run failed"):
        run_signs("mine.py:Mine", seeds=2)
    write_file("sign.txt", "-1")
    assert run_signs("mine.py:Mine", seeds=2, resume=True) == ([-1, -1], 0)


def test_conditions_with_equal_descriptions_have_separate_runs():
    write_plugin("mymod.py", "self.sign")
    strategy_class = importlib.import_module("mymod").Mine
    strategies = strategy_class(), strategy_class()
    strategies[1].sign = -1
    assert run_signs(*strategies) == ([1, -1], 0)
    assert run_signs(*strategies, resume=True) == ([1, -1], 2)


def test_fresh_reuses_nothing_and_excludes_resume():
    assert [run_study("random", fresh=fresh).reused for fresh in (False, False, True)] == [0, 1, 0]
    with pytest.raises(market.InputError, match="fresh and resume cannot be combined"):
        run_study("random", fresh=True, resume=True)


def do_nothing(world, step, rng):
    pass


class Constant(Scorer):
    def score(self, history, consumers, rng):
        return [1.0] * history.n_items


@pytest.mark.parametrize(
    ("strategy", "overrides", "is_reused"),
    [
        ("diverse,base=popular", {}, True),
        (Popular, {}, True),
        (Diverse(base=Popular()), {}, True),
        ("random", {"strategies.mine.power": 2}, True),
        ("mine", {}, False),
        ("random+mine@2", {}, False),
        ("diverse,base=mine", {}, False),
        ("diverse", {"diverse.base": "mine"}, False),
        (Diverse(base=Constant()), {}, False),
        ("random", {"dynamics.custom": do_nothing}, False),
        (
            "random",
            {"consumers.choice": {"kind": "clicks"}, "site.product": {"strategy": "mine"}},
            False,
        ),
    ],
)
def test_only_builtin_runs_are_reused_by_default(install, strategy, overrides, is_reused):
    install("mymod", PLUGIN.format(header="", sign="1"), ENTRY_POINT)
    reused_counts = [
        run_study([strategy], values=overrides, resume=resume).reused
        for resume in (False, False, True)
    ]
    assert reused_counts == [0, int(is_reused), 1]


def test_only_runs_of_plugin_arm_are_repeated(install):
    install("mymod", PLUGIN.format(header="", sign="1"), ENTRY_POINT)
    for expected in 0, 1:  # the run in which every consumer has A
        test = market.abtest(
            SCENARIO, "random", "mine", splits=[0.5], seeds=1, out="t", report=False
        )
        assert test.reused == expected


def test_trained_builtin_object_is_not_mistaken_for_untrained():
    strategy = Popular()
    assert [run_study([strategy]).reused for _ in range(2)] == [0, 1]
    state = pickle.dumps(strategy)
    strategy.recommend(make_history([{0, 1}, {1}], n_items=40), [0], 1, make_rng())
    assert pickle.dumps(strategy) != state
    assert [run_study([strategy]).reused for _ in range(2)] == [0, 1]


def test_user_metric_does_not_prevent_reuse():
    write_file(
        "mine.py",
        "import market\ndef mine(log): return market.metrics(log, 'utility').drop('metric')",
    )
    run_study("random")
    study = run_study("random", metrics="mine.py:mine")
    assert study.reused == 1
    assert study.per_seed("random", "mine") == pytest.approx(study.per_seed("random", "utility"))


def test_run_copied_over_another_seed_is_repeated():
    study = run_study("random", seeds=2)
    shutil.copytree(*(study.log("random", seed).folder for seed in (0, 1)), dirs_exist_ok=True)
    repeated = run_study("random", seeds=2)
    assert repeated.reused == 1
    assert repeated.results.equals(study.results)


def test_study_logs_progress(monkeypatch, caplog):
    monkeypatch.setattr(market.progress, "PROGRESS_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, market.progress.PROGRESS_LOGGER.name):
        run_study("random", seeds=2)
    events = [message for message in caplog.messages if "event=study_progress" in message]
    assert len(events) == 2
    assert "completed=2 total=2" in events[-1]


# The study's directory


def test_study_leaves_foreign_files_unchanged(cli):
    files = {"study.json": '{"format": 1}', "summary.csv": "a,b", "report.html": "<p>Mine"}
    market.run(SCENARIO, "random", out="s")
    for name, text in files.items():
        Path("s", name).write_text(text)
    assert cli("compare", "yamashita2009", "random", *SMALL_FLAGS, "--out", "s").code == 2
    with pytest.raises(market.InputError, match="not a report of recmarket's"):
        market.report(market.read_log("s"))
    assert {name: Path("s", name).read_text() for name in files} == files


def test_scenarios_have_separate_default_directories(cli):
    for name in "書店", "食品":
        Path(f"{name}.toml").write_text("steps = 1\nitems.count = 20\nconsumers.count = 5")
        assert cli("compare", f"{name}.toml", "random", "--seeds", 1).code == 0
    assert {path.parent.name for path in Path("studies").glob("*/report.html")} == {"書店", "食品"}


@pytest.mark.parametrize(
    ("command", "directory"),
    [(["compare", "random"], "shop"), (["abtest", "random", "popular"], "shop-abtest")],
)
def test_scenario_files_of_same_name_keep_separate_results(cli, command, directory):
    for steps, file in (1, "a/shop.toml"), (2, "b/shop.toml"), (3, "./a/../a/shop.toml"):
        write_file(file, f"steps = {steps}\nitems.count = 20\nconsumers.count = 20")
        assert cli(command[0], file, *command[1:], "--seeds", 1, "--jobs", 1).code == 0
    steps_by_directory = {
        path.parent.name: json.loads(path.read_text())["details"]["scenario"]["steps"]
        for path in Path("studies").glob("*/*.json")
    }
    assert steps_by_directory == {directory: 3, f"{directory}-2": 2}


def test_previous_results_remain_while_summary_is_locked(monkeypatch):
    run_study("random")
    Path("s/report.html").write_text("the old report")
    contents = {path: path.read_bytes() for path in Path("s").glob("[!.]*.*")}
    replace = Path.replace

    def replace_unless_summary(temporary_path, path):
        if path.name == "summary.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(temporary_path, path)

    monkeypatch.setattr(Path, "replace", replace_unless_summary)
    with pytest.raises(market.RunError, match=r"summary\.csv: Access is denied; close any program"):
        market.compare(SCENARIO, "random", seeds=2, out="s")
    assert {path: path.read_bytes() for path in Path("s").glob("[!.]*.*")} == contents
    assert market.read_study("s").seeds == [0]
