"""The kernels and a real model on emulated 64-bit Arm processors, with no setting that names a feature."""

import pytest

from tests.full.arm.machines import KEPT, Python, emulated_arm, floor
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

pytestmark = pytest.mark.timeout(3600)

WITH_DOT_PRODUCT, WITHOUT = "neoverse-n1", "cortex-a53"


@pytest.mark.parametrize("oldest", [False, True], ids=["newest llvmlite", "oldest llvmlite"])
def test_the_dot_product_is_found_and_the_spin_pauses(oldest):
    report = emulated_arm(WITH_DOT_PRODUCT, oldest).run("small_product")
    assert report["llvmlite"].startswith(floor("llvmlite")) == oldest
    assert report["dot"] == "arm_dot"
    assert report["instructions"]["sdot"] == 4
    assert "isb" in report["instructions"]


def test_a_processor_without_the_dot_product_is_not_given_it():
    report = emulated_arm(WITHOUT).run("small_product")
    assert report["dot"] == "portable_dot"
    assert "sdot" not in report["instructions"]


def test_the_kernel_tests_pass():
    report = emulated_arm(WITH_DOT_PRODUCT).run("kernel_tests", "products", "blocks", "rows", "conversions", "team")
    assert report["dot"] == "arm_dot"


def test_the_encoders_tests_pass():
    assert emulated_arm(WITH_DOT_PRODUCT).run("kernel_tests", "encoder")["dot"] == "arm_dot"


def test_the_reference_text():
    report = emulated_arm(WITH_DOT_PRODUCT).run("story", checkpoint(SMOLLM), STORY_PROMPT, "12")
    assert report["text"] == STORY_GREEDY


def test_a_quantised_model_computes_what_the_portable_twin_does():
    """The twin lowers its codes too. That changes the last bit of some sums, which rounding to bytes then magnifies."""
    arguments = checkpoint(SMOLLM), STORY_PROMPT, "4", "int8"
    twin = Python(settings={"NUMBA_CACHE_DIR": str(KEPT / "compiled-with-lowered-codes")})
    expected = twin.run("story_with_lowered_codes", *arguments)  # It also packs the weights, outside the emulator.
    report = emulated_arm(WITH_DOT_PRODUCT).run("story", *arguments)
    assert report["dot"] == "arm_dot"
    assert STORY_GREEDY.startswith(report["text"])
    assert 0 > report["logprob"] == pytest.approx(expected["logprob"], abs=1e-4)
