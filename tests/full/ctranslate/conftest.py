import pytest
import tokenizers
import transformers

from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a tiny checkpoint, with the tokenizer that CTranslate2's converter asks for."""
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 259))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(259), strict=True)), "<unk>"))
    special = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], words, strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)

    def make(architecture, **overrides):
        folder = tmp_path_factory.mktemp(architecture)
        tokenizer.save_pretrained(folder)
        return tiny_checkpoint(folder, architecture, **overrides)

    return make
