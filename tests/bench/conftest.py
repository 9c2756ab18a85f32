from tests.graphs.conftest import _no_grad  # noqa: F401
from tests.graphs.fake_cuda import gpu  # noqa: F401
