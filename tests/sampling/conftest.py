from tests.graphs.fake_cuda import gpu  # noqa: F401
