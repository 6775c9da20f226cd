"""The dot product of each instruction set, and its portable twin."""

import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from openllm.engine.kernels import dots
from openllm.engine.kernels.jit import IS_X86
from openllm.engine.kernels.tiles import INTS


def test_the_portable_twin_passes_the_products_tests(tmp_path):
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+avx,+f16c" if IS_X86 else "+neon"}
    tests = str(Path(__file__).with_name("test_products.py"))
    program = (
        "import sys, pytest; from openllm.engine.kernels import dots; assert dots.HOST_DOT is dots.portable_dot;"
        "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', sys.argv[1]]))"
    )
    environment = os.environ | plain | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program, tests], env=environment, capture_output=True, text=True)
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
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(INTS, [INTS] * 3), "product")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit(builder, *function.args))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    assembly = llvm.Target.from_triple(triple).create_target_machine(features=features).emit_assembly(parsed)
    assert assembly.count(instruction) == count
