import os
import shutil
import subprocess

import pytest


@pytest.fixture
def run_browser(tmp_path):
    """Return a function that opens a file in Chromium with more flags, and gives what it prints."""
    paths = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    browser = next(filter(None, paths), None)
    if not browser:
        pytest.skip("no Chromium is installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=10000"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"

    def run_browser(path, *extra_flags):
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        command = [browser, *flags.split(), profile, *extra_flags, path.absolute().as_uri()]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=120
        ).stdout

    return run_browser
