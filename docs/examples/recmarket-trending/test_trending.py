import pytest

from strategies.testing import checks_for


@pytest.mark.parametrize("check", checks_for("trending"), ids=str)
def test_trending_passes_check(check):
    check()
