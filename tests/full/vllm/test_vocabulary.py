from contextlib import closing

import transformers

from tests.support.backends import complete, open_backend
from tests.support.constraints import regex
from tests.support.models import SMOLLM
from tests.support.tiny import tiny_checkpoint


def test_a_tokenizer_may_have_more_tokens_than_its_model(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama", tokenizer=SMOLLM, head_dim=32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["[PAD]"])
    tokenizer.save_pretrained(folder)
    with closing(open_backend(folder, tmp_path / "cache", name="vllm", kv_cache_size=2**22)) as backend:
        [token_ids] = complete(backend, [504], constraint=regex(r"a\[PAD\]"), eos_token_id=[2])
    assert tokenizer.decode(token_ids) == "a[PAD]"
