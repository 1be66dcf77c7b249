"""An all-reduce: one GPU reduces over every copy, and stores the result to them all.

It then reads the result back through its own copy's ordinary address.
"""

import contextlib

import jax.numpy as jnp
import numpy as np
import pytest

from tests.library.run import multicast_memory
from tests.library.run.launching import expect, random, switch
from tests.library.run.reductions import DTYPES, OPERATIONS, PAIRS

THREADS = 128
FP8 = {"E4M3": jnp.float8_e4m3fn, "E5M2": jnp.float8_e5m2}
RELAXED = "RELAXED, RELAXED, Scope::SYSTEM, false"
# An operation, a type, the words in an access, and the kernel's other template arguments.
CASES = {
    "sm_90a": [
        *((op, name, 2 if "64" in name else 1, RELAXED) for op, name in PAIRS),
        ("ADD", "F32", 2, "WEAK, WEAK, Scope::SYSTEM, false"),
        ("ADD", "F32", 4, "ACQUIRE, RELEASE, Scope::SYSTEM, false"),
        ("MAX", "F16", 2, "RELAXED, RELAXED, Scope::GPU, false"),
        ("ADD", "BF16", 4, "RELAXED, RELAXED, Scope::SYSTEM, true"),
    ],
    "sm_100a": [
        ("MAX", "E5M2", 1, RELAXED),
        ("ADD", "E4M3", 4, "RELAXED, RELAXED, Scope::SYSTEM, true"),
    ],
}


def source(arch):
    call = "reduce_piece<{}, {}, {}, {}>(address, own_copy, out)"
    calls = (call.format(*case) for case in CASES[arch])
    return f"""
#include "gpumem/multimem.cuh"

using namespace gpumem;
using enum Consistency;
using enum Dtype;
using enum ReduceOp;

template <ReduceOp Op, Dtype Type, u32 Words, Consistency Load, Consistency Store, Scope Among,
          bool WideSum>
GPUMEM_DEVICE void reduce_piece(u64 address, u64 own_copy, void* out) {{
  auto* piece = reinterpret_cast<Vector<u32, Words>*>(address) + threadIdx.x;
  const auto reduced = multimem_ld_reduce<Op, Type, Words, Load, Among, WideSum>(piece);
  multimem_st<Type, Store, Among>(piece, reduced);
  fence_proxy_alias();
  using Piece = Vector<u32, Words>;
  static_cast<Piece*>(out)[threadIdx.x] = reinterpret_cast<Piece*>(own_copy)[threadIdx.x];
}}

__global__ void all_reduce(u32 variant, u64 address, u64 own_copy, void* out) {{
  {switch(calls)}
  __threadfence_system();
}}
"""


@pytest.mark.parametrize(
    ("arch", "case"), [(arch, case) for arch in CASES for case in CASES[arch]], ids=str
)
def test_all_reduce(check, arch, case):
    op, name, words, _ = case
    dtype = np.dtype((DTYPES | FP8)[name])
    copies = random((multicast_memory.DEVICES, THREADS * words * 4 // dtype.itemsize), dtype)
    reduced = OPERATIONS[op](*copies)
    missing = None if multicast_memory.is_supported() else multicast_memory.NEEDS
    mapping = contextlib.nullcontext((0, 0, None)) if missing else multicast_memory.mapped(copies)
    with mapping as (address, own_copy, read):
        arguments = CASES[arch].index(case), address, own_copy, expect(reduced)
        check(source(arch), "all_reduce", *arguments, arch=arch, missing=missing)
        assert [copy.tobytes() for copy in read()] == [reduced.tobytes()] * len(copies)
