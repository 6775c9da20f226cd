import asyncio
from contextlib import closing

import pytest

from openllm_core.exceptions import ValidationError
from tests.support.backends import open_backend, outputs_of, request, tokenizer_of
from tests.support.constraints import regex
from tests.support.models import SMOLLM
from tests.support.tiny import tiny_checkpoint


def test_a_constraint_that_meets_a_limit_fails_no_other_row_of_its_batch(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama", tokenizer=SMOLLM)
    tokenizer = tokenizer_of(SMOLLM)
    endless = {"constraint": regex("x|y((a{9999}){9999}){9999}"), "suppress_tokens": tokenizer.encode("x").ids}
    requests = [request([504], **endless), request([504], constraint=regex(r"a<\|im_start\|>"))]

    async def run(backend):
        for each in requests:  # Compiled once, the two arrive together.
            await (await backend.submit(each)).aclose()
        failing, other = [await backend.submit(each) for each in requests]
        with pytest.raises(ValidationError, match="cannot be enforced"):
            _ = [event async for event in failing]  # Its first token may come before the failure.
        return [event async for event in other]

    with closing(open_backend(folder, tmp_path / "cache", name="ctranslate", threads=1)) as backend:
        assert tokenizer.decode(*outputs_of(asyncio.run(run(backend)))) == "a<|im_start|>"
