"""Blackwell's ragged kernel gets the dense one's verification, for given sizes and indices."""

import dataclasses
import re

import pytest

from tests.gemm_kernels import compiled, gate_and_residual, planned
from tests.helpers import F32
from tests.verified.test_blackwell import ONE, PAIR
from tests.verified.verifier import needs_the_verifier, verify

pytestmark = needs_the_verifier


def row_by_row(ptx):
    """The verifier lacks gather4, so each becomes four copies of one row."""

    def copies(match):
        destination, table, column, rows, barrier = match.groups()
        return "".join(
            "cp.async.bulk.tensor.2d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
            f" [{destination}+{128 * i}], [{table}, {{{column}, {row}}}], [{barrier}];\n"
            for i, row in enumerate(rows.split(", "))
        )

    return re.sub(r"\S+gather4\S+ \[(\S+)\], \[(\S+), \{(\S+), (.+)\}\], \[(\S+)\];", copies, ptx)


@pytest.fixture
def report(tmp_path):
    """One cluster takes all the tiles."""

    def run(text, extents, routing, fields, check_product=True):
        gemm = planned(text, sizes=extents | {"g": len(routing[0])}, **fields)
        launch = dataclasses.replace(gemm.launch(), grid=gemm.launch().cluster)
        return verify(
            gemm, launch, row_by_row(compiled(gemm).ptx), tmp_path, check_product, routing
        )

    return run


SCATTERED = [(7 * i + 3) % 10 for i in range(24)]

PRODUCTS = {
    "rows": ("rk,gkn->rn", {"r": 32, "k": 64, "n": 56}, ([1, 15, 0, 16],), ONE),
    "transposed weights, cut sizes": (
        "rk,gnk->rn",
        {"r": 24, "k": 64, "n": 64},
        ([0] * 33 + [19, 90, 4],),
        ONE,
    ),
    "pair": ("rk,gkn->rn", {"r": 136, "k": 64, "n": 72}, ([0, 136],), PAIR),
    "two terms": ("rk,gnk->rn", {"r": 16, "k": 64, "n": 32, "terms": 2}, ([5, 11],), ONE),
    "depth": ("rm,rn->gmn", {"r": 200, "m": 24, "n": 64}, ([5, 75, 30],), ONE),
    "gather": ("tk,gkn->rn", {"r": 24, "t": 10, "k": 128, "n": 64}, ([5, 19], SCATTERED), ONE),
    # The verifier cannot sum over a stack of rows, so these indices make a slice.
    "depth, gather": (
        "rm,tn->gmn",
        {"r": 72, "t": 150, "m": 24, "n": 64},
        ([5, 67], range(3, 147, 2)),
        ONE,
    ),
    "gate": (
        "rk,gkn->rn",
        {"r": 24, "k": 64, "n": 64},
        ([5, 19],),
        ONE | {"tile_n": 128, "epilogue": gate_and_residual},
    ),
}


@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
def test_it_is_the_product(report, case):
    found = report(*case)
    assert (found["result"], found["warnings"]) == ("verified", []), found["diagnostics"]


# The verifier cannot prove TF32 products, and the reference has no rows of zeros.
RACE_CHECKS = {
    "depth, TF32": ("rm,rn->gmn", {"r": 40, "m": 24, "n": 64}, ([0, 35],), ONE | {"dtype": F32}),
    "rows left over": ("rk,gkn->rn", {"r": 24, "k": 64, "n": 64}, ([5, -1],), ONE),
    "gather, out of range": (
        "tk,gkn->rn",
        {"r": 6, "t": 10, "k": 192, "n": 64},
        ([6], [3, 11, 10, 9, 2**20, 3]),
        ONE,
    ),
}


@pytest.mark.parametrize("case", RACE_CHECKS.values(), ids=RACE_CHECKS)
def test_it_has_no_race_or_deadlock(report, case):
    found = report(*case, check_product=False)
    assert (found["result"], found["warnings"]) == ("race_free", []), found["diagnostics"]


# By name: the header, a text in it, what replaces that, a case above, and the finding.
BUGS = {
    "a chunk is stored over the next group": (
        ("ragged_store.cuh", "row + Chunk::kRows <= end_row_of(tile)", "row < end_row_of(tile)"),
        PRODUCTS["rows"],
        "potential_race",
    ),
    "the MMA does not wait for the lanes that clear": (
        ("ragged_consumer.cuh", "__syncwarp();", ""),
        RACE_CHECKS["depth, TF32"],
        "potential_race",
    ),
    "half of a gather's bytes are expected": (
        ("gather_loader.cuh", "kBytes = sizeof(Tile)", "kBytes = sizeof(Tile) / 2"),
        RACE_CHECKS["gather, out of range"],
        "not_wellsynced",
    ),
}


@pytest.mark.parametrize(("edit", "case", "finding"), BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_found(report, edit_header, edit, case, finding):
    edit_header(*edit)
    assert report(*case, check_product=False)["result"] == finding
