import pytest

pytest.register_assert_rewrite("tests.full.contract", "tests.support.keras_suite")
