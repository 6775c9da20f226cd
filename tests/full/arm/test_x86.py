"""The x86 processors that this machine is not: older ones run, and newer ones are compiled for."""

import pytest

from tests.full.arm.machines import aimed_at, emulated_x86, floor, oldest_numba
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

pytestmark = pytest.mark.timeout(3600)

AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


@pytest.fixture(params=[False, True], ids=["newest llvmlite", "oldest llvmlite"])
def compile_for(request):
    def compile_products(cpu, features):
        report = aimed_at(cpu, features, [oldest_numba()] if request.param else []).run("compile_products")
        assert report["llvmlite"].startswith(floor("llvmlite")) == request.param
        # LLVM turns what a processor lacks into calls: `rintf`, `fmaf`, or `__extendhfsf2`, which nothing provides.
        assert {name for name in report["symbols"] if not name.startswith(("_ZN", "NRT_"))} - {"memset"} == {"usleep"}
        return report["instructions"]

    return compile_products


@pytest.mark.parametrize(
    ("cpu", "features", "wanted"),
    [
        ("alderlake", f"{AVX2},+avxvnni", {"vpdpbusd ymm", "vcvtph2ps ymm"}),
        ("skylake-avx512", AVX512, {"vpmaddubsw", "vcvtph2ps zmm", "vfmadd231ps zmm"}),
        ("icelake-server", f"{AVX512},+avx512vnni", {"vpdpbusd zmm", "vcvtph2ps zmm", "vfmadd231ps zmm"}),
        ("x86-64", "", {"mulps xmm"}),
    ],
    ids=["VNNI", "AVX-512", "AVX-512 VNNI", "SSE2"],
)
def test_the_products_compile_to_the_processors_instructions(compile_for, cpu, features, wanted):
    assert wanted <= set(compile_for(cpu, features))


def test_the_kernel_tests_pass_with_sse2_alone():
    """NumPy's wheels need more than this, so only Numba is held to it."""
    assert aimed_at("x86-64", "").run("kernel_tests", "products", "blocks", "rows", "conversions")["features"] == []


def test_the_encoders_tests_pass_with_sse2_alone():
    assert aimed_at("x86-64", "").run("kernel_tests", "encoder")["features"] == []


def test_the_kernel_tests_pass_with_avx2():
    assert aimed_at("haswell", AVX2).run("kernel_tests", "products", "blocks")["dot"] == "avx2_dot"


def test_the_reference_text_without_f16c():
    """An x86-64-v2, as virtual machines have by default. The emulator refuses any later instruction."""
    machine, arguments = emulated_x86("Nehalem"), ("story", checkpoint(SMOLLM), STORY_PROMPT)
    found = machine.run("target")
    assert not {"avx", "fma", "f16c"} & set(found["features"])
    # Compiling is much quicker outside the emulator, which then finds the kernels in the cache.
    aimed_at(found["cpu"], found["flags"]).run(*arguments, "1")
    assert machine.run(*arguments, "12")["text"] == STORY_GREEDY


def test_every_float32_narrows_as_the_instruction_narrows_it():
    report = aimed_at("haswell", AVX2).run("narrow_everything")
    assert (report["compared"], report["different"]) == (2**32, 0)
