import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_wheel_contains_every_source_file(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-compile", "--target", tmp_path / "site", ROOT], check=True)
    for package in "market", "strategies", "scenarios":
        files = (path for path in (ROOT / package).rglob("*.*") if "__pycache__" not in path.parts)
        assert all((tmp_path / "site" / path.relative_to(ROOT)).is_file() for path in files)

    script = "import market; print(market.__file__, market.load_scenario('umeda2009-1').source)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert output.count(str(tmp_path / "site")) == 2
