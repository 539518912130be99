"""Behavior in the user's environment: shadowing modules, encodings and signals."""

import os
import signal
import subprocess
import sys

import pytest

LOAD_BUNDLED_SCRIPT = """
import market
from market.experiments.reproduction import PAPERS

assert all(market.load_scenario(name).name == name for name in market.scenarios())
assert all(callable(PAPERS.load(name)) for name in PAPERS.list_names())
print(*market.scenarios(), *PAPERS.list_names())
"""


def run_python(*arguments, directory, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True)


def write_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")


@pytest.mark.slow
def test_user_package_named_scenarios_shadows_nothing(tmp_path):
    write_file(
        tmp_path / "scenarios" / "__init__.py", "raise SystemExit('this must not be imported')"
    )
    result = run_python("-c", LOAD_BUNDLED_SCRIPT, directory=tmp_path)
    assert result.stderr == b""
    assert {b"living-shop", b"umeda2009"} <= set(result.stdout.split())


@pytest.mark.parametrize(
    ("file", "expected_name"), [("strategies.py",) * 2, ("strategies/__init__.py", "strategies")]
)
def test_user_module_named_strategies_is_reported(tmp_path, file, expected_name):
    write_file(tmp_path / file, "from strategies import Scorer")
    write_file(tmp_path / "script.py", "import market")
    message = run_python("script.py", directory=tmp_path).stderr.decode().splitlines()[-1]
    assert message.startswith(f"ImportError: {tmp_path / expected_name} hides recmarket's package")
    assert "give it another name" in message


@pytest.mark.slow
def test_redirected_output_is_utf8(tmp_path):
    write_file(tmp_path / "shop.toml", 'name = "書店"')
    arguments = "-m", "market", "scenarios"
    success = run_python(*arguments, "shop.toml", directory=tmp_path, PYTHONIOENCODING="cp1252")
    failure = run_python(*arguments, "食品.toml", directory=tmp_path, PYTHONIOENCODING="cp1252")
    assert success.stdout.decode() == 'name = "書店"'
    assert failure.stderr.decode().startswith("error: 食品.toml")


def test_terminated_import_leaves_no_files(tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    write_file(tmp_path / "orders.csv", "user,item\n1,2\n")
    script = (
        "import time; from market.data import loading; from market.cli.main import main;"
        "loading.read_tables = lambda *_: (print(flush=True), time.sleep(60));"
        "main(['import', 'orders.csv', '--out', 'history'])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        assert any(temporary_directory.iterdir())
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert {path.name for path in tmp_path.rglob("*")} == {"orders.csv", "tmp"}
