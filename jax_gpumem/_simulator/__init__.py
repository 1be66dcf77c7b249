"""Runs a kernel's PTX on the CPU, in NumPy. docs/interpret.md says what it models.

`ptx` reads the text, and `program` gives its variables addresses. `scheduler` lets the warps of
`machine` take turns. The first time that a warp reaches an instruction, `decoding` finds it among
`instructions`, which turn it into a closure over arrays of 32 lanes.
"""
