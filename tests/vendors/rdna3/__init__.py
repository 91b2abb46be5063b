"""An interpreter for the machine code of AMD's gfx1100, as far as clopt's kernels use it.

It is exact about registers, lanes, barriers and addresses. It has no caches and no timing, so a
load has ended when it returns, and it keeps denormals. An instruction that it lacks raises.
"""
