"""What the processor offers the kernels, and what LLVM must be told of it."""

import ctypes
import sys
from typing import Any

import numba
from numba.core.registry import cpu_target

# What Numba really compiles for, which its settings and its distrust of some processors make less than the host has.
_TRIPLE, _, _NUMBA_FLAGS = cpu_target.target_context.codegen().magic_tuple()

IS_X86: bool = _TRIPLE.startswith("x86_64")
IS_ARM: bool = _TRIPLE.startswith(("aarch64", "arm64"))

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def _arm_has_dot_product() -> bool:
    """The system is asked, since LLVM leaves this feature out of what it reports."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
    return sys.platform == "darwin"  # Every Mac with an Arm has it, from the M1 on.


def _may_use_amx() -> bool:
    """Linux lets a process use the matrix unit only once it has asked."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


_IS_FOR_HOST = numba.config.CPU_FEATURES is None
ADDED_FLAGS = ["+dotprod"] if IS_ARM and _IS_FOR_HOST and _arm_has_dot_product() else []
_FLAGS = [*filter(None, _NUMBA_FLAGS.split(",")), *ADDED_FLAGS]

_UNUSABLE = {"amx-int8"} if "+amx-int8" in _FLAGS and not _may_use_amx() else set()

CPU_FEATURES = frozenset(flag[1:] for flag in _FLAGS if flag.startswith("+")) - _UNUSABLE
"""LLVM's names for the instruction sets that kernels may use."""


def allow_cpu_features(builder: Any) -> None:
    """Let the function that is being emitted use the features that Numba does not know of.

    Numba's own target cannot be given them: it serves the whole process, and is fixed by whoever uses Numba first.
    """
    if ADDED_FLAGS:
        # Not `add`, which takes only attributes that have no value.
        builder.function.attributes.update([f'"target-features"="{",".join(_FLAGS)}"'])
