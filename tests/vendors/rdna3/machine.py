"""Running a kernel: each work-group in turn, and its waves in turn from barrier to barrier."""

import ast
import re
from functools import cache

import numpy as np

from rdna3.access import compile_access
from rdna3.code_object import Disassembler
from rdna3.operands import EXEC, NULL, VCC, Scalar, parse
from rdna3.scalar import compile_scalar
from rdna3.vector import compile_vector

# These are about timing, caches and denormals.
_NO_EFFECT = ("s_waitcnt", "s_delay_alu", "s_nop", "s_clause", "s_sendmsg", "s_set_inst_prefetch")
_NO_EFFECT += ("s_denorm_mode", "buffer_gl0_inv")
_BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not Scalar(VCC).truths(wave).any(),
    "s_cbranch_vccnz": lambda wave: Scalar(VCC).truths(wave).any(),
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
}
_RUBBISH = 0xFFC0FFEE  # It is a NaN, and no valid address.
_WAVE_32, _ARGUMENTS_ADDRESS = 1 << 10, 1 << 3  # among a kernel's inputs


class Wave:
    def __init__(self, lanes, memory, local):
        self.lanes, self.memory, self.local = lanes, memory, local
        self.scalars, self.vectors = [_RUBBISH] * 128, np.full((256, lanes), _RUBBISH, np.uint32)
        self.scalars[NULL], self.scc = 0, False
        self.active, self.counter = np.ones(lanes, bool), 0


class Kernel:
    def __init__(self, code, comgr):
        assert code.target.endswith("gfx1100") and not code.undefined
        assert code.inputs & ~_WAVE_32 == _ARGUMENTS_ADDRESS
        assert not code.kernel[".private_segment_fixed_size"]
        self.code, self._lanes = code, 32 if code.inputs & _WAVE_32 else 64
        self._instruction_at = cache(Disassembler(comgr, code).instruction_at)

    def run(self, groups, group, arguments, memory):
        """`arguments` is their address. `memory.view(address, size)` gives bytes, or raises."""
        for index in range(groups):
            local = np.full(self.code.kernel[".group_segment_fixed_size"], 255, np.uint8)
            waves = []
            for first in range(0, group, self._lanes):
                waves.append(wave := Wave(self._lanes, memory, local))
                wave.vectors[0], wave.counter = first + np.arange(wave.lanes), self.code.entry
                Scalar(0, 2).write(wave, arguments)
                Scalar(self.code.group_id_register).write(wave, index)
                Scalar(EXEC).write(wave, wave.vectors[0] < group)
            with np.errstate(all="ignore"):
                while waves:
                    waves = [wave for wave in waves if self._run_to_a_stop(wave) == "s_barrier"]

    def _run_to_a_stop(self, wave):
        while True:
            text, size = self._instruction_at(wave.counter)
            wave.counter += size
            if text in ("s_barrier", "s_endpgm"):
                return text
            _compiled(text)(wave)


@cache
def _compiled(text):
    if text.startswith(_NO_EFFECT):
        return lambda wave: None
    (name, operands, modifiers), *_ = parts = [_parsed(part) for part in text.split(" :: ")]
    if name in _BRANCHES:
        return _branch(_BRANCHES[name], 4 * int(np.uint16(operands[0].text).view(np.int16)))
    if "_load_" in name or "_store_" in name:
        return compile_access(name, operands, modifiers)
    if name.startswith("s_"):
        return compile_scalar(name, operands)
    halves = [compile_vector(*part) for part in parts]

    def run(wave):
        # Both halves of a dual instruction read before either writes.
        for target, values in [result for half in halves for result in half(wave)]:
            target.write(wave, values)

    return run


def _branch(is_taken, distance):
    def run(wave):
        wave.counter += distance if is_taken(wave) else 0

    return run


def _parsed(text):
    name, *words = text.replace(", ", " ").split()
    operands, modifiers = [], {}
    for word in words:
        if modifier := re.fullmatch(r"([a-z]\w+):(.+)|(clamp)", word):
            modifiers[modifier[1] or modifier[3]] = ast.literal_eval(modifier[2] or "1")
        else:
            operands.append(parse(word))
    return re.sub(r"_dual|_e32$|_e64$", "", name), operands, modifiers
