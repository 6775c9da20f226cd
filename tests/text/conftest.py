import pytest

from openllm.text.tokenizers.auto_tokenizer import TransformersTokenizer, load_transformers_tokenizer
from openllm.text.tokenizers.light import load_light_tokenizer
from tests.support.models import FLAN_T5, SMOLLM, checkpoint
from tests.support.vocabularies import save_tokenizer, sentencepiece_bpe


@pytest.fixture(scope="session")
def vocabularies(tmp_path_factory):
    """One tokenizer of each kind."""
    folder = tmp_path_factory.mktemp("llama")
    save_tokenizer(folder, sentencepiece_bpe(), model_type="llama", tokenizer_class="LlamaTokenizer")
    return {
        "byte-level": load_light_tokenizer(checkpoint(SMOLLM)),
        "byte-fallback": load_light_tokenizer(folder),
        "unigram": TransformersTokenizer(load_transformers_tokenizer(checkpoint(FLAN_T5), None, {})),
    }
