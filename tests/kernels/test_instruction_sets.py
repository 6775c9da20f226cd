"""The dot product of each instruction set, and the portable twins of what a processor may lack."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from openllm.kernels import dots
from openllm.kernels.float16 import HALF_BITS, portable_from_float16, portable_to_float16
from openllm.kernels.processor import CPU_FEATURES
from openllm.kernels.tiles import FLOATS, INTS, portable_rint


def assembly(emit, result, operands, triple, features=""):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(result, operands), "operation")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, *function.args))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return llvm.Target.from_triple(triple).create_target_machine(features=features).emit_assembly(parsed)


# On x86 the first is SSE2 alone: no AVX, FMA, F16C or rounding instruction.
LESSER = {"portable_dot": ("generic", "", "test_products or Q6_K")}
if "avx2" in CPU_FEATURES and dots.HOST_DOT is not dots.avx2_dot:
    LESSER["avx2_dot"] = (
        "haswell",
        "+sse4.1,+avx,+avx2,+fma,+f16c",
        "saturate and (test_products or Q8_0 or Q5_K or Q6_K)",
    )


@pytest.mark.parametrize("dot", LESSER)
def test_lesser_processors_pass_the_products_tests(dot, tmp_path):
    """tests/full/arm has them pass all."""
    cpu, features, chosen = LESSER[dot]
    tests = [str(Path(__file__).with_name(f"test_{name}.py")) for name in ("products", "blocks")]
    program = (
        f"import sys, pytest; from openllm.kernels import dots; assert dots.HOST_DOT is dots.{dot};"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', *sys.argv[1:]]))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program, *tests, "-k", chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("emit", "triple", "features", "instruction", "count"),
    [
        (dots.avx2_dot, "x86_64-linux-gnu", "+avx2", "vpmaddubsw", 2),
        (dots.vnni_dot, "x86_64-linux-gnu", "+avx2,+avxvnni", "vpdpbusd", 2),
        (dots.vnni512_dot, "x86_64-linux-gnu", "+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpbusd", 1),
        (dots.arm_dot, "aarch64-linux-gnu", "+neon,+dotprod", "sdot", 4),
    ],
)
def test_each_dot_product_compiles_to_its_instruction(emit, triple, features, instruction, count):
    assert assembly(emit, INTS, [INTS] * 3, triple, features).count(instruction) == count


@pytest.mark.parametrize(
    ("emit", "result", "operand"),
    [
        (portable_from_float16, FLOATS, HALF_BITS),
        (portable_to_float16, HALF_BITS, FLOATS),
        (portable_rint, FLOATS, FLOATS),
    ],
)
def test_the_portable_twins_call_no_library(emit, result, operand):
    assert "call" not in assembly(emit, result, [operand], "x86_64-linux-gnu")


def test_only_the_features_that_numba_compiles_for_are_used():
    """Numba also turns AVX off unasked, on processors that it distrusts. LLVM aborts on what it was not given."""
    program = "from openllm.kernels import dots; print(dots.HOST_DOT.__name__)"
    environment = os.environ | {"NUMBA_ENABLE_AVX": "0"}
    chosen = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert chosen.strip() in {"portable_dot", "arm_dot"}
