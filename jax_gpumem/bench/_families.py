"""The benchmark's rows, gathered from the families of ops."""

from jax_gpumem._cases.benchmark import Case
from jax_gpumem._core.op import modules_by_family

_MODULES = modules_by_family("jax_gpumem._ops.{}.cases.benchmark")
_TABLES = {name: table for module in _MODULES for name, table in module.TABLES.items()}
FAMILIES = {name: _TABLES[name].cases for name in sorted(_TABLES, key=lambda x: _TABLES[x].rank)}


def parse(text: str) -> Case:
    """Reads the name of a case, of any class that has a row in a table."""
    plain = " ".join(text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split())
    kinds = dict.fromkeys(type(case) for cases in FAMILIES.values() for case in cases)
    for kind in kinds:
        if case := kind.parse(plain):
            if mistake := case.mistake():
                raise ValueError(f"{plain!r} {mistake}")
            return case
    *forms, last = (repr(kind.usage) for kind in kinds)
    raise ValueError(f"{text!r} is not of the form {', '.join(forms)} or {last}")
