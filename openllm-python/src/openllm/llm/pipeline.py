"""A request's way through a loaded model: to token ids that fit it, to the backend, and back to text."""

import contextlib
import copy
import functools
import itertools
import numbers
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import attrs

from openllm.engine.constraints.messages import ConstraintError
from openllm.forks import Owner, finalize
from openllm.lanes import in_lane, size_of
from openllm.llm.batches import batch_places, run_batch, when_there_is_room
from openllm.llm.images.prepared import in_lane_for
from openllm.llm.images.sight import Sight
from openllm.llm.request import GenerationRequest, Keywords, P, Prompt, read_request
from openllm.llm.streams import ChatStream, GenerationStream, LiveStream, RevisedStream
from openllm.text.chat_plan import ChatPlan, plan_chat
from openllm.text.image_spans import pictures_of
from openllm.text.infill import InfillFormat, Surroundings
from openllm.text.replies.choice import ChoiceText, Detokenizer
from openllm.text.response_format import Structure
from openllm.text.templates import literal_text
from openllm.text.templates.chat_format import ChatFormat, common_length
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Backend, Constraint, PromptImage, Request
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ContextLengthError, UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import GenerationOutput

_SHORT_PROMPT_LENGTH = 1024
"""Up to here, tokenizing takes about as long as handing it to a thread would."""
_SLICE_LENGTH = 65536
_NUM_TOKENS_AT_A_CUT = 32
"""More than cutting a text in two can add to its count."""

_FIELDS_OF_EVERY_BACKEND = frozenset(
    ["max_new_tokens", "best_of", "stop", "skip_special_tokens", "pad_token_id", "bos_token_id", "eos_token_id"]
)


class LimitTooHighError(ContextLengthError):
    """The prompt fits, and a reply of `room` tokens would."""

    def __init__(self, message: str, *, param: str | None = None, room: int = 0) -> None:
        super().__init__(message, param=param)
        self.room = room


class _Prepared(NamedTuple):
    text: str
    request: Request
    asked: GenerationConfig
    """The caller's settings. For `best_of` the backend's request has others."""


class Pipeline:
    """A backend trusts what it is given, so token ids and lengths are checked here and nowhere else."""

    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        config: LLMConfig,
        engine: EngineConfig,
        *,
        chat_formats: Mapping[str | None, ChatFormat | ValidationError],
        sight: Sight,
        end_ids: Sequence[int],
        is_encoder_decoder: bool,
    ) -> None:
        """`chat_formats` are by adapter, with the model's under None. A bad template stops only chats."""
        self.backend = backend
        self.tokenizer = tokenizer
        self.engine = engine
        self.batch_places = batch_places(engine)
        self._config = config
        self._chat_formats = chat_formats
        self._sight = sight
        self._adapters = [name for name in chat_formats if name is not None]
        self._end_ids: dict[str | None, tuple[int, ...]] = {}
        for name, chat_format in chat_formats.items():
            turn_ends = chat_format.turn_end.token_ids if isinstance(chat_format, ChatFormat) else ()
            self._end_ids[name] = tuple(
                id_ for id_ in dict.fromkeys([*end_ids, *turn_ends]) if id_ < backend.vocab_size
            )
        self._is_encoder_decoder = is_encoder_decoder
        # Also runs when the last `LLM` and stream have let go, and at the interpreter's exit.
        self.close = finalize(self, backend.close)
        self._owner = Owner()

    def read(self, prompt: P, keywords: Keywords, salts: Sequence[object] = ()) -> GenerationRequest[P]:
        return read_request(prompt, keywords, self._config, self._adapters, salts)

    async def generate(self, request: GenerationRequest[Prompt]) -> GenerationStream:
        """Queue it. Any refusal is raised here, before the first delta."""
        size = len(request.prompt) if isinstance(request.prompt, Sequence) else 0
        pictures = pictures_of(request.prompt)
        if request.around or pictures or size > _SHORT_PROMPT_LENGTH:
            size += len(request.around.text) if request.around else 0
            return await self._submit(await in_lane_for(pictures, size, lambda: self._prepare(request)))
        return await self._submit(self._prepare(request))

    async def chat(self, request: GenerationRequest[Conversation]) -> ChatStream:
        return await self._chat(request, await self.plan(request.prompt, request.structure, request.adapter))

    async def _chat(self, request: GenerationRequest[Conversation], plan: ChatPlan) -> ChatStream:
        rendered = cast("GenerationRequest[Prompt]", request)

        def open_stream(constraint: Constraint | None) -> Awaitable[GenerationStream]:
            return self.generate(attrs.evolve(rendered, prompt=plan.prompt, structure=Structure(constraint)))

        return await open_chat(plan, open_stream, self.tokenizer)

    async def batch(self, requests: Sequence[GenerationRequest[Prompt]]) -> list[GenerationOutput]:
        # Every prompt is checked first, so that a bad one does not waste the work on the others.
        size = size_of([request.prompt for request in requests])
        pictures = [picture for request in requests for picture in pictures_of(request.prompt)]
        prepared = await in_lane_for(pictures, size, lambda: [self._prepare(request) for request in requests])

        async def finish(each: _Prepared) -> GenerationOutput:
            return await (await when_there_is_room(lambda: self._submit(each))).collect()

        return await run_batch(prepared, finish, window=self.batch_places // requests[0].width)

    async def check_chat(self, request: GenerationRequest[Conversation]) -> Callable[[], Awaitable[ChatStream]]:
        """Raise what `chat` would before it asks the backend. The result is `chat`, without rendering again."""
        plan = await self.plan(request.prompt, request.structure, request.adapter)
        rendered = cast("GenerationRequest[Prompt]", request)
        rendered = attrs.evolve(rendered, prompt=plan.prompt, structure=Structure(plan.constraints[-1]))
        await in_lane_for(plan.prompt.pictures, len(plan.prompt), lambda: self._prepare(rendered))
        return functools.partial(self._chat, request, plan)

    async def plan(self, conversation: Conversation, structure: Structure, adapter: str | None) -> ChatPlan:
        """Render the conversation, and learn what its reply will look like."""
        chat_format = self._chat_formats[adapter]
        if isinstance(chat_format, ValidationError):
            raise copy.copy(chat_format)
        source = structure.constraint and structure.constraint.source
        size = size_of(conversation.messages, conversation.tools, conversation.variables, source)

        def render() -> ChatPlan:
            plan = plan_chat(chat_format, conversation, structure)
            if "marks" in self.backend.capabilities:
                plan.prompt.forks = chat_format.forks(conversation, plan.prompt)
            return plan

        return await in_lane(size, render)

    def text_of(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        token_ids = read_token_ids(prompt, self.backend.vocab_size, param="prompt")
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def _prepare(self, request: GenerationRequest[Prompt]) -> _Prepared:
        """Check all that depends on the model and its backend, but for the room in its queue."""
        self._owner.check()
        prompt, asked, constraint = request.prompt, request.config, request.structure.constraint
        final: dict[str, object] = {}
        if request.adapter is not None:
            self._require("adapter", param="adapter_name")
        if constraint:
            self._require("constraint", param="response_format")
            # A default stop string would cut an answer that must be whole.
            if "stop" not in request.given and not (isinstance(prompt, ChatPrompt) and prompt.has_free_answer):
                final["stop"] = ()
        # Clients send a whole config back.
        has_usual_ends = asked.eos_token_id in ((), self._config.generation_config.eos_token_id)
        end_ids = self._end_ids[request.adapter] if has_usual_ends else asked.eos_token_id
        if (asked.best_of or 0) > asked.n:
            final |= {"n": asked.best_of, "logprobs": asked.logprobs or 0}

        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        whole: Prompt = prompt
        images: Sequence[PromptImage] = ()
        if request.around:
            token_ids = self._encode_gap(prompt, request.around)
            end_ids += tuple(id_ for id_ in self._infill_format.end_ids if id_ < self.backend.vocab_size)
        else:
            token_ids = self._encode(prompt, asked, param=param)
        if isinstance(prompt, str) and pictures_of(prompt):
            token_ids, images, whole = self._sight.process(prompt, request.cache_salt, self.backend)
        final["eos_token_id"] = end_ids
        config = asked.updated(**final, max_new_tokens=self._room(len(token_ids), request, param=param))
        token_ids = read_token_ids(token_ids, self.backend.vocab_size, param=param)
        self._check_token_ids(config)
        for name in sorted(config.changed_fields() - _FIELDS_OF_EVERY_BACKEND):
            self._require(name, param=name if name in asked.changed_fields() else "best_of")

        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(token_ids, skip_special_tokens=False)
        for_backend = Request(
            id=request.id or uuid.uuid4().hex,
            token_ids=token_ids,
            config=config,
            images=images,
            adapter=request.adapter,
            constraint=constraint,
            cache_salt=request.cache_salt,
            marks=self._marks(whole, token_ids) if isinstance(whole, ChatPrompt) else (),
            marked_token=prompt.call_token if isinstance(prompt, ChatPrompt) else None,
        )
        return _Prepared(text, for_backend, asked)

    def _marks(self, prompt: ChatPrompt, token_ids: list[int]) -> list[int]:
        is_bare = not prompt.has_special_tokens
        starts = (encode_text(self.tokenizer, prompt.start(end), add_special_tokens=is_bare) for end in prompt.forks)
        return [common_length(start, token_ids) for start in starts]

    async def _submit(self, prepared: _Prepared) -> GenerationStream:
        text, request, asked = prepared
        events = await self.backend.submit(request)
        stream = LiveStream(events, request, str(text), lambda: self._new_choice(text, request))
        if request.config.n == asked.n:
            return stream
        return RevisedStream(stream, lambda output: _likeliest(output, asked))

    def _new_choice(self, prompt: str, request: Request) -> ChoiceText:
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        hidden_ids = self.tokenizer.special_ids if request.config.skip_special_tokens else frozenset()
        if chat and chat.marker_ids:
            hidden_ids -= chat.marker_ids
        is_new_text = self._is_encoder_decoder or (chat is not None and not chat.is_unfinished)
        # A constraint has judged the first space too, so it stays.
        begins_text = is_new_text and (request.constraint is None or bool(chat and chat.has_free_answer))
        detokenizer = Detokenizer(self.tokenizer, hidden_ids=hidden_ids, begins_text=begins_text)
        parser = chat.new_parser() if chat and chat.new_parser else None
        return ChoiceText(detokenizer, request.config, chat.turn_ends if chat else (), parser)

    def _require(self, capability: str, *, param: str) -> None:
        if capability not in self.backend.capabilities:
            raise UnsupportedError(f"{param} is not supported with this model and backend: leave it out.", param=param)

    def _check_token_ids(self, config: GenerationConfig) -> None:
        vocab_size = self.backend.vocab_size
        for name in ("logit_bias", "suppress_tokens", "stop_token_ids", "eos_token_id"):
            _check_range(getattr(config, name), vocab_size, param=name)
        _check_range(itertools.chain.from_iterable(config.bad_words_ids), vocab_size, param="bad_words_ids")

    def _encode(self, prompt: Prompt, config: GenerationConfig, *, param: str) -> Sequence[int]:
        if isinstance(prompt, str):
            _refuse_huge_text(self.tokenizer, prompt, self.backend.context_length, param=param)
            prompt = encode_text(self.tokenizer, prompt, add_special_tokens=True)
            if not prompt and config.bos_token_id is not None:
                prompt = [config.bos_token_id]
        elif not isinstance(prompt, list | tuple):
            message = f"The prompt must be a string or a list of token ids, not {type(prompt).__name__}."
            raise ValidationError(message, param=param)
        if not prompt:
            raise ValidationError("The prompt is empty: give at least one token.", param=param)
        return prompt

    def _encode_gap(self, prefix: Prompt, around: Surroundings) -> Sequence[int]:
        if not isinstance(prefix, str) or isinstance(prefix, ChatPrompt):
            raise ValidationError("suffix needs a prompt that is text, not token ids or messages.", param="suffix")
        _check_text(whole := prefix + around.text)
        _refuse_huge_text(self.tokenizer, whole, self.backend.context_length, param="prompt")
        return self._infill_format.encode(prefix, around)

    @functools.cached_property
    def _infill_format(self) -> InfillFormat:
        return InfillFormat.require(self.tokenizer)

    def _room(self, num_prompt_tokens: int, request: GenerationRequest[Prompt], *, param: str) -> int:
        """The most tokens to generate. A default limit shrinks to the room left; a request's own must fit."""
        config, context_length = request.config, self.backend.context_length
        must_fit = "max_new_tokens" in request.given and not request.is_limit_a_ceiling
        room = context_length if self._is_encoder_decoder else context_length - num_prompt_tokens
        needed = max(config.min_new_tokens, config.max_new_tokens or 0 if must_fit else 0)
        start = f"The model's maximum context length is {context_length} tokens, but the prompt has {num_prompt_tokens}"
        if num_prompt_tokens > context_length or room < 1:
            raise ContextLengthError(f"{start}, which leaves no room for a reply. Shorten it.", param=param)
        if needed > room:
            message = f"{start} and {needed} more were asked for. Shorten it, or ask for {room} at most."
            raise LimitTooHighError(message, param=param, room=room)
        return min(config.max_new_tokens or room, room)


async def _likeliest(output: GenerationOutput, asked: GenerationConfig) -> GenerationOutput:
    """By the mean log-probability, as OpenAI ranks them: the sum would always pick the shortest."""
    ranked = sorted(output.outputs, key=lambda chunk: -chunk.cumulative_logprob / max(len(chunk.token_ids), 1))
    chosen = [
        attrs.evolve(chunk, index=index, logprobs=None if asked.logprobs is None else chunk.logprobs)
        for index, chunk in enumerate(ranked[: asked.n])
    ]
    return attrs.evolve(output, outputs=chosen)


async def open_chat(
    plan: ChatPlan, open_stream: Callable[[Constraint | None], Awaitable[GenerationStream]], tokenizer: Tokenizer
) -> ChatStream:
    """With the first of the plan's constraints that the backend can enforce."""
    *wished, demanded = plan.constraints
    stream = None
    for constraint in wished:
        with contextlib.suppress(ConstraintError, UnsupportedError):
            stream = stream or await open_stream(constraint)
    try:
        stream = stream or await open_stream(demanded)
    except ValidationError as error:
        if not (demanded and plan.demand and error.param == "response_format"):
            raise
        raise type(error)(str(error).replace(error.param, plan.demand.name, 1), param=plan.demand.param) from error
    return ChatStream(stream, plan.new_parser, plan.parse, tokenizer.token_bytes)


def encode_text(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    _check_text(text)
    has_them = isinstance(text, ChatPrompt) and text.has_special_tokens
    return literal_text.encode(tokenizer, text, add_special_tokens=add_special_tokens and not has_them)


def _refuse_huge_text(tokenizer: Tokenizer, text: str, context_length: int, *, param: str) -> None:
    """Refuse a text that is far too long, at a cost that follows the context's length and not the text's."""
    if len(text) <= _SLICE_LENGTH:
        return
    num_tokens = 0
    for start in range(0, len(text), _SLICE_LENGTH):
        piece = text[start : start + _SLICE_LENGTH]
        num_tokens += len(encode_text(tokenizer, piece, add_special_tokens=False)) - _NUM_TOKENS_AT_A_CUT
        if num_tokens > context_length and start + len(piece) < len(text):
            raise ContextLengthError(
                f"The model's maximum context length is {context_length} tokens, but the prompt has {len(text)} "
                f"characters and more than {num_tokens} tokens. Shorten it.",
                param=param,
            )


def read_token_ids(token_ids: Sequence[int], vocab_size: int, *, param: str) -> list[int]:
    if not isinstance(token_ids, list | tuple):
        raise ValidationError(f"{param} must be a list of token ids, not {type(token_ids).__name__}.", param=param)
    kinds: set[type] = set(map(type, token_ids))
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise ValidationError(f"{param} holds something that is not a token id.", param=param)
    _check_range(token_ids, vocab_size, param=param)
    return list(map(int, token_ids))


def _check_range(token_ids: Iterable[int], vocab_size: int, *, param: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            message = f"{param} holds the token id {token_id}, but the model's ids are 0 to {vocab_size - 1}."
            raise ValidationError(message, param=param)


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ValidationError(f"The prompt must be a string, not {type(text).__name__}.", param="prompt")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"The prompt is not valid Unicode: it holds the lone surrogate {text[error.start]!a}."
        raise ValidationError(message, param="prompt") from error
