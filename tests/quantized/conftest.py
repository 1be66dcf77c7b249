from tests.accelerate.conftest import takes_all  # noqa: F401 (a fixture)
from tests.gemm.conftest import place  # noqa: F401 (a fixture)
from tests.sharding.conftest import launched  # noqa: F401 (a fixture)
