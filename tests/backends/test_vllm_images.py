"""Finding vLLM's runs of image tokens in our own prompt, which needs no vLLM."""

import pytest

from openllm.backends.vllm.images import find_runs
from openllm_core.exceptions import UnsupportedError


def test_equal_runs_are_found_in_turn():
    assert find_runs([1, 9, 9, 9, 9, 2, 9, 3, 9], [[9, 9], [9, 9], [9, 3, 9]]) == [1, 3, 6]


@pytest.mark.parametrize("ours", [[1, 9, 2], [1, 9, 9, 9, 2], [9, 2, 9]])
def test_another_number_or_order_of_tokens_is_refused(ours):
    with pytest.raises(UnsupportedError, match="use the pt backend"):
        find_runs(ours, [[9, 9]])
