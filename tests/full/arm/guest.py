"""Programs for the other machine: `python -m tests.full.arm.guest NAME [ARGUMENTS]` ends with a line of JSON."""

import json
import re
import sys
from collections import Counter

import llvmlite
import numba
import numpy as np

# Numba is used before the kernels are imported, as it may be in a user's program. That fixes its target.
numba.njit(lambda: None)

from openllm.kernels import activations, dots, formats, matrix, processor, products, team  # noqa: E402
from openllm.kernels.jit import intrinsic, kernel  # noqa: E402
from openllm.kernels.memory import load, store  # noqa: E402
from openllm.kernels.pointers import pointer  # noqa: E402
from openllm.kernels.tiles import INTS, LANES, elementwise  # noqa: E402


def read_assembly(*functions):
    """Their instructions, on x86 also with the kind of register that they write, and the functions that they name."""
    assembly = "".join(function.inspect_asm(function.signatures[0]) for function in functions)
    lines = re.findall(r"^\t(?:\{vex\}\s+)?([a-z]\w*)(?:.*%([xyz]mm)\d+$)?", assembly, re.MULTILINE)
    symbols = re.findall(r"^\t(?:movabsq\t\$|callq\t)([A-Za-z_]\w*)", assembly, re.MULTILINE)
    names = [name for name, _ in lines] + [f"{name} {register}" for name, register in lines if register]
    return {"instructions": Counter(names), "symbols": sorted(set(symbols))}


def target():
    """What Numba compiles for."""
    _, cpu, flags = numba.core.registry.cpu_target.target_context.codegen().magic_tuple()
    return {"cpu": cpu, "flags": flags}


def small_product():
    """Run one dot product as a team's task. It compiles in a fraction of the time that a whole product takes."""
    layout = formats.LAYOUTS[formats.Q8_0]

    @intrinsic
    def byte_dot(_, sums, codes, x):
        return elementwise(lambda b, *rows: dots.add_dots(b, [rows[0]], [[rows[1:]]], layout)[0], sums, codes, x)

    @numba.njit
    def add_dots(board, member, sums, codes, row):
        total, weights, x = pointer(sums, np.int32), pointer(codes, np.int32), pointer(row, np.int32)
        for _ in team.share(team.take_seat(board, member), 1):
            store(total, byte_dot(load(total), load(weights), load(x)))

    codes, x = np.random.default_rng(0).integers([[[0]], [[-127]]], [[[256]], [[128]]], (2, LANES, 4))
    sums = np.zeros(LANES, np.int32)
    team.Team(1).run(add_dots, sums, codes.astype(np.uint8), x.astype(np.int8))
    np.testing.assert_array_equal(sums, ((codes - dots.code_offset(layout)) * x).sum(axis=1))
    return read_assembly(add_dots)


def compile_products():
    """Compile the products of every format, and run nothing."""
    sharing, rows = kernel(products.multiply.py_func), np.zeros((2, 2), np.float32)
    arguments = rows.astype(np.int64), 0, np.zeros(1, matrix.MATRIX)[0], rows, rows, rows
    sharing.compile(tuple(map(numba.typeof, arguments)))
    routines = [
        *{*map(activations.rounding_routine, formats.LAYOUTS.values())},
        *map(products._panel_routine, matrix.FORMAT_BITS),
    ]
    compiled = [kernel(routine._function) for routine in routines]
    for function, routine in zip(compiled, routines, strict=True):
        function.compile(routine._parameters)
    return read_assembly(sharing, *compiled)


def narrow_everything():
    from tests.kernels.test_conversions import narrow_both_ways

    floats, (host, portable) = np.arange(2**16, dtype=np.uint32), np.empty((2, 2**16), np.uint16)
    compared = different = 0
    for _ in range(2**16):
        narrow_both_ways(floats, host, portable)
        compared, different = compared + len(floats), different + int(np.count_nonzero(host != portable))
        floats += 2**16
    return {"compared": compared, "different": different}


def kernel_tests(*names):
    import pytest

    files = [f"tests/{'runners/fused' if name == 'encoder' else 'kernels'}/test_{name}.py" for name in names]
    options = ["-q", "-p", "no:cacheprovider", "--timeout=0", "--noconftest"]  # The runners' conftest imports torch.
    assert pytest.main([*options, *files]) == pytest.ExitCode.OK
    return {}


def story(folder, prompt, num_tokens, quantize=None):
    import openllm

    llm = openllm.LLM(folder, backend="pt", runner="fused", quantize=quantize, threads=1, prompt_lookup=False)
    (choice,) = llm.generate(prompt, max_new_tokens=int(num_tokens), temperature=0, logprobs=0).outputs
    return {"text": choice.text, "logprob": choice.cumulative_logprob}


def story_with_lowered_codes(*arguments):
    """By the portable dot product, on signed codes as `sdot` has them. It needs a cache of its own."""

    def signed_dot(builder, sums, codes, x):
        flip = INTS(0x80808080 - 2**32)
        excess = dots.portable_dot(builder, INTS(0), flip, x)
        return builder.sub(dots.portable_dot(builder, sums, builder.xor(codes, flip), x), excess)

    dots.HOST_DOT, dots.TAKES_SIGNED_CODES = signed_dot, True
    return story(*arguments)


if __name__ == "__main__":
    report = globals()[sys.argv[1]](*sys.argv[2:])
    machine = {"dot": dots.HOST_DOT.__name__, "features": sorted(processor.CPU_FEATURES)}
    print(json.dumps(report | machine | {"llvmlite": llvmlite.__version__}))
