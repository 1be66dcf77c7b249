from tests.gemm.conftest import place  # noqa: F401 (a fixture)
