"""The floating-point instructions of common epilogues. Approximate ones are exact here."""

import numpy as np

from tests.simulator.arithmetic import TYPES, bits, read
from tests.simulator.machine import instruction

_FUNCTIONS = {
    "abs": np.abs,
    "copysign": lambda sign, x: np.copysign(x, sign),
    "div": np.divide,
    "ex2": np.exp2,
    "fma": lambda a, b, c: a * b + c,
    "lg2": np.log2,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: x**-0.5,
    "sqrt": np.sqrt,
}


@instruction(*_FUNCTIONS)
def _function(warp, opcode, result, *operands):
    if opcode[-1] != "f32" or {"rm", "rp", "rz", "sat"} & {*opcode}:
        raise NotImplementedError(f"the simulator lacks {'.'.join(opcode)}")
    values = (read(warp, x, "f32").astype(np.float64) for x in operands)
    warp[result] = bits(_FUNCTIONS[opcode[0]](*values).astype(np.float32))


@instruction("fma.rn.bf16x2", "fma.rn.f16x2")
def _packed_fma(warp, opcode, result, *operands):
    half = TYPES[opcode[-1].removesuffix("x2")]
    a, b, c = (read(warp, x, "b32").view(half).astype(np.float64) for x in operands)
    warp[result] = (a * b + c).astype(half).view(np.uint32)
