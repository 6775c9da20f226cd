"""One of transformers' tokenizers behind our protocol."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from openllm.text.tokenizers.files import find_templates, read_settings
from openllm.text.tokenizers.pieces import Pieces
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from openllm_core.json_files import clean_folder


class TransformersTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.vocab_size = len(tokenizer)
        self.special_tokens = {
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        }
        added = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
        self.special_ids = frozenset([*tokenizer.all_special_ids, *added])
        self.added_tokens = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items()}
        self.response_template = getattr(tokenizer, "response_template", None)
        self.infill_tokens: Mapping[str, str] = {}
        templates = tokenizer.chat_template or {}
        templates = {"default": templates} if isinstance(templates, str) else templates
        # A subclass's own loader may have read a file with a byte order mark.
        self.chat_templates = {name: source.removeprefix("\ufeff") for name, source in templates.items()}
        self._pieces = Pieces(self, self._spell)
        self.drops_first_space = self._pieces.drops_first_space

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.convert_tokens_to_ids(token)
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        # The clean-up takes back spaces that a stream has sent already.
        text = self._tokenizer.decode(
            list(token_ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        return self._pieces[token_id]

    def to_json(self) -> str:
        if not self._tokenizer.is_fast:
            raise UnsupportedError(
                "Structured output and forced tool calls need a tokenizer.json, and this model has none.",
                param="response_format",
            )
        return str(self._tokenizer.backend_tokenizer.to_str())

    def _spell(self, token_id: int) -> str | bytes | None:
        return self._tokenizer.convert_ids_to_tokens(token_id) if token_id < self.vocab_size else None


def load_transformers_tokenizer(folder: Path, class_name: str | None, options: Mapping[str, Any]) -> Any:
    import transformers
    from huggingface_hub.errors import StrictDataclassError

    from openllm.text.tokenizers.light import has_own_splits, read_backend

    templates = {}
    if "gguf_file" not in options:  # We read them first, since transformers' errors do not say which file is at fault.
        read_settings(folder)
        templates = find_templates(folder)
    try:
        loader = getattr(transformers, class_name or "AutoTokenizer")
        tokenizer = loader.from_pretrained(clean_folder(folder), **options)
    except StrictDataclassError as error:  # AutoTokenizer reads the model's config too.
        raise ModelLoadError(f"Cannot load {folder / 'config.json'}: {' '.join(str(error).split())}") from error
    except Exception as error:  # A tokenizer's class may raise anything.
        needs_code = "trust_remote_code" in str(error)
        cause = "it runs its own code. If you trust it, pass --trust-remote-code." if needs_code else str(error)
        raise ModelLoadError(f"Cannot load the tokenizer in {folder}: {' '.join(cause.split())}") from error
    if not tokenizer.encode("a b", add_special_tokens=False):  # Without its files, transformers makes an empty one.
        raise ModelLoadError(f"{folder} has no tokenizer: save one there with save_pretrained.")
    if templates and not tokenizer.chat_template:  # It leaves chat_template.json to a processor.
        tokenizer.chat_template = templates["default"] if templates.keys() == {"default"} else templates
    if type(tokenizer) is transformers.GPT2Tokenizer and (file := folder / "tokenizer.json").is_file():
        saved = read_backend(file)
        if has_own_splits(saved):
            tokenizer.backend_tokenizer.pre_tokenizer = saved.pre_tokenizer
    return tokenizer
