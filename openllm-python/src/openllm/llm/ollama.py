"""What an Ollama model's system text, messages and parameters mean here."""

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from openllm.store import StoredModel
from openllm.store.ollama import Modelfile, read_modelfile
from openllm.text.infill import InfillFormat
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.messages import Message, read_messages
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError, ValidationError

logger = logging.getLogger("openllm")

OPTION_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_window",
    "num_predict": "max_new_tokens",
}
_OFF_IF_NEGATIVE = {"seed": None, "num_predict": None, "top_k": 0, "repeat_last_n": 0}
OPTIONS_ELSEWHERE = (
    "num_ctx",
    "num_keep",
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "use_mmap",
    "draft_num_predict",
)
"""The first is the engine's. The others only tell Ollama how to use its machine."""


class OllamaChatFormat(ChatFormat):
    """A conversation gets the model's system text unless it opens with its own, and then the model's messages."""

    system: Sequence[Message] = ()
    history: Sequence[Message] = ()

    def take_opening(self, modelfile: Modelfile, model_id: str) -> None:
        self.system = read_messages([{"role": "system", "content": modelfile.system}]) if modelfile.system else ()
        try:
            self.history = read_messages(modelfile.messages) if modelfile.messages else ()
        except ValidationError as error:
            raise ModelLoadError(f"The messages in the Modelfile of {model_id} cannot be used. {error}") from error

    def render(self, conversation: Conversation) -> ChatPrompt:
        own = list(itertools.takewhile(lambda message: message["role"] == "system", conversation.messages))
        messages = [*(own or self.system), *self.history, *conversation.messages[len(own) :]]
        return super().render(attrs.evolve(conversation, messages=messages))


def modelfile_of(model: StoredModel) -> Modelfile | None:
    """None unless it came from Ollama."""
    manifest = model.ollama_manifest
    return read_modelfile(manifest, model.path.parent, model.model_id) if manifest else None


def require_template(model: StoredModel) -> None:
    """One that can fill gaps is of use without a template, so only its chats are refused."""
    if model.ollama_manifest is None:
        return
    from openllm.text.tokenizers.gguf import GgufTokenizer
    from openllm.weights.gguf.file import GgufFile
    from openllm.weights.gguf.ollamas_gemma import is_ollamas_gemma3

    if (file := GgufFile(model.path)).get("tokenizer.chat_template", str) or is_ollamas_gemma3(file):
        return
    with contextlib.suppress(UnsupportedError):  # Of a vocabulary that only llama.cpp reads.
        if InfillFormat.find(GgufTokenizer(model.path)):
            return
    raise no_template(model.model_id)


def no_template(model_id: str) -> UnsupportedError:
    """Without its Go template, a chat model would get a plain transcript, and answer badly for no visible reason."""
    return UnsupportedError(
        f"{model_id} has no Jinja chat template, and Ollama's own kind cannot be used here: give the model's with "
        "--chat-template.",
        param="chat_template",
    )


def generation_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """A Modelfile's parameters or a request's options, unchecked, under our names."""
    given = dict(options)
    if given.get("repeat_last_n") == 0:
        given["repeat_penalty"] = 1.0
    if given.get("num_predict") == 0:
        del given["num_predict"]
    for name, off in _OFF_IF_NEGATIVE.items():
        if isinstance(given.get(name), int) and given[name] < 0:
            given[name] = off
    return {field: given[name] for name, field in OPTION_FIELDS.items() if given.get(name) is not None}


def special_stops(stops: Sequence[object], tokenizer: Tokenizer) -> dict[str, int]:
    """Those stop strings that are special tokens, with their ids."""
    ids = {stop: tokenizer.added_tokens.get(stop) for stop in stops if isinstance(stop, str)}
    return {stop: id_ for stop, id_ in ids.items() if id_ is not None and id_ in tokenizer.special_ids}


def with_parameters(defaults: Mapping[str, Any], modelfile: Modelfile, tokenizer: Tokenizer) -> dict[str, Any]:
    """Unchecked generation defaults. A stop string that is a special token never shows, so its id ends a reply."""
    if others := sorted(modelfile.parameters.keys() - {*OPTION_FIELDS, *OPTIONS_ELSEWHERE}):
        logger.warning("Ignoring the Ollama model's %.200a, which the sampler lacks.", ", ".join(others))
    values = {**defaults, **generation_fields(modelfile.parameters)}
    if isinstance(stops := values.get("stop"), list):
        ends = special_stops(stops, tokenizer)
        values["stop"] = [stop for stop in stops if not (isinstance(stop, str) and stop in ends)]
        values["eos_token_id"] = sorted({*values["eos_token_id"], *ends.values()})
    return values


def with_context(engine: EngineConfig, modelfile: Modelfile, model: StoredModel) -> EngineConfig:
    """As in Ollama, `num_ctx` can shorten the context, and cannot stretch it."""
    from openllm.weights.gguf.file import GgufFile

    length = modelfile.parameters.get("num_ctx")
    if engine.max_model_len is not None or length is None:
        return engine
    if not isinstance(length, int) or isinstance(length, bool) or length < 1:
        logger.warning("Ignoring the num_ctx of %s, which is no number of tokens.", model.model_id)
        return engine
    file = GgufFile(model.path)
    longest = file.get(f"{file.get('general.architecture', str)}.context_length", int) or 0
    return engine.updated(max_model_len=length) if length <= longest else engine
