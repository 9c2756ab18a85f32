import pytest

from ddpm_fast.integrations.tracing import cache


@pytest.fixture(autouse=True)
def _clear_plan_caches():
    """Otherwise a test could pass with a plan that another test traced."""
    cache._plan_caches.clear()
