"""What every adapter shares: the install error, and the isolation of global state."""

import random
import subprocess
import sys
import warnings

import numpy as np
import pytest

from strategies import InputError, create
from strategies.adapters.isolation import isolate_global_state


def sample_global_generators():
    return random.random(), np.random.random()  # noqa: NPY002


@pytest.mark.parametrize("package", ["cornac", "implicit", "lenskit"])
def test_missing_package_error_gives_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        create(package)


@pytest.mark.slow
def test_listing_strategies_imports_no_library():
    source = "import strategies, sys; strategies.available(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert "strategies.adapters.lenskit" in modules
    assert not {"cornac", "implicit", "lenskit", "torch"} & set(modules)


def test_isolation_seeds_global_generators():
    samples = []
    for seed in 1, 1, 2:
        sample_global_generators()
        with isolate_global_state(seed):
            samples.append(sample_global_generators())
    assert samples[0] == samples[1]
    assert set(samples[0]).isdisjoint(samples[2])


def test_isolation_restores_global_generators_after_error():
    with isolate_global_state(1):
        expected = sample_global_generators()
    with isolate_global_state(1):
        with pytest.raises(ZeroDivisionError), isolate_global_state(2):
            raise ZeroDivisionError(sample_global_generators())
        assert sample_global_generators() == expected


def test_isolation_discards_output_only_in_block(capsys, recwarn):
    with isolate_global_state(0):
        print("epoch 1")
        print("progress", file=sys.stderr)
        warnings.warn("deprecated", stacklevel=1)
    print("after")
    assert capsys.readouterr() == ("after\n", "")
    assert not recwarn


@pytest.mark.slow
def test_isolation_seeds_and_restores_pytorch():
    import torch

    torch.set_num_threads(2)
    samples = []
    for _ in range(2):
        torch.rand(1)
        expected_state = torch.get_rng_state()
        with isolate_global_state(1):
            samples.append(torch.rand(1).item())
            assert torch.get_num_threads() == 1
        assert torch.equal(torch.get_rng_state(), expected_state)
    assert samples[0] == samples[1]
    assert torch.get_num_threads() == 2
