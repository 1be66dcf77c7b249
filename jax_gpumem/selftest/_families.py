"""The self-test's checks, gathered from the families of ops."""

from jax_gpumem._core.op import modules_by_family

_MODULES = sorted(modules_by_family("jax_gpumem._ops.{}.cases.selftest"), key=lambda x: x.RANK)
FAMILIES = {
    f"{implementation}-{check.name}": check
    for implementation in ("cuda", "pallas")
    for module in _MODULES
    for check in module.CHECKS
    if check.implementation == implementation
}
