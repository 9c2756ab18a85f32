import pytest

from ddpm_fast.integrations.patching import array_cache


@pytest.fixture(params=["host", "simulated device"])
def memory(request, monkeypatch):
    """With the second parameter, arrays are checked as on a GPU, where their bytes can't be compared."""
    if request.param != "host":
        monkeypatch.setattr(array_cache, "is_in_host_memory", lambda tensor: False)
