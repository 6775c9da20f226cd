"""Inside the host process: gives each choice to `AsyncLLM` as a request of its own, and sends back what comes."""

import asyncio
import dataclasses
import gc
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import vllm
from vllm.exceptions import VLLMClientError
from vllm.inputs import TokensPrompt, tokens_input
from vllm.logprobs import Logprob
from vllm.multimodal.inputs import PlaceholderRange
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestOutputCollector

from openllm.backends.vllm.adapters import Adapters
from openllm.backends.vllm.arguments import check_stages, engine_arguments, warnings_about
from openllm.backends.vllm.images import Pictures, find_runs
from openllm.backends.vllm.messages import Load, Loaded, Start, Step, Stop, Verdict, send
from openllm.backends.vllm.sampling import Translator
from openllm.backends.vllm.stats import StatsRecorder
from openllm_core.backend import Event, FinishReason, Logprobs
from openllm_core.exceptions import GenerationError, OpenLLMException, ValidationError

_HEALTH_SECONDS = 1
_FINISH_REASONS: Mapping[str | None, FinishReason | None] = {None: None, "stop": "stop", "length": "length"}


class Relay:
    def __init__(self, command: Load, channel: socket.socket) -> None:
        self._load = command
        self._channel = channel
        self._adapters = Adapters(command.spec)
        self._recorder = StatsRecorder(on_step=self._send_soon)
        self._news: list[tuple[int, Event | OpenLLMException]] = []
        self._is_send_due = False
        self._followers: dict[str, asyncio.Task[None]] = {}
        arguments = engine_arguments(command, self._adapters)
        self._engine = AsyncLLM.from_engine_args(arguments, stat_loggers=[self._recorder.new_logger])
        self._translator = Translator(
            vocab_size=self._engine.model_config.get_vocab_size(),
            eos_token_id=self._engine.renderer.get_eos_token_id() if command.has_tokenizer else None,
            speculates=self._engine.vllm_config.speculative_config is not None,
            adapts_head="lm_head" in self._adapters.targets,
        )

    async def prepare(self) -> Loaded:
        check_stages(self._engine.vllm_config)
        await self._adapters.load_into(self._engine)
        gc.freeze()  # What exists now lives for ever. Walking it in each full collection would stall every stream.
        model, parallel = self._engine.model_config, self._engine.vllm_config.parallel_config
        dtype = str(model.dtype).removeprefix("torch.")
        split = f"{parallel.tensor_parallel_size} tensor by {parallel.pipeline_parallel_size} pipeline"
        others = {"constraint": self._load.has_tokenizer, "images": model.supports_multimodal_inputs}
        return Loaded(
            context_length=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            capabilities=self._translator.capabilities | {name for name, is_able in others.items() if is_able},
            stats=self._recorder.stats,
            description=f"vLLM {vllm.__version__}, as {dtype}" + (f", split {split}" * (parallel.world_size > 1)),
            warnings=warnings_about(self._load.spec, dtype, model.max_model_len),
        )

    async def serve(self, commands: asyncio.Queue[Start | Stop | None]) -> None:
        """Return when the command None comes, or the engine has died."""
        watch = asyncio.create_task(self._watch_health(commands))
        try:
            while (command := await commands.get()) is not None:
                await (self._start(command) if isinstance(command, Start) else self._stop(command))
        finally:
            for task in (watch, *self._followers.values()):
                task.cancel()
            self._engine.shutdown()

    async def _watch_health(self, commands: asyncio.Queue[Start | Stop | None]) -> None:
        while not self._engine.errored:
            await asyncio.sleep(_HEALTH_SECONDS)
        commands.put_nowait(None)

    async def _start(self, command: Start) -> None:
        job_id, request, lark, pictures = command
        refusal: OpenLLMException | None = None
        try:
            adapter = self._adapters.named(request.adapter)
            choices, salt = self._translator.choices_of(request, lark), request.cache_salt.hex() or None
            shown = await self._with_images(request.token_ids, pictures, salt) if pictures else None
            for index, params in enumerate(choices):
                name = _name(job_id, index)
                prompt = shown or tokens_input(list(request.token_ids), cache_salt=salt)
                outputs = await self._engine.add_request(name, prompt, params, lora_request=adapter)
                self._followers[name] = asyncio.create_task(self._follow(job_id, index, outputs))
        except OpenLLMException as error:
            refusal = error
        except VLLMClientError as error:
            param = getattr(error, "parameter", None) or ("response_format" if request.constraint else None)
            refusal = ValidationError(f"vLLM refuses the request: {_brief(error)}", param=param)
        except Exception as error:
            refusal = _failure(error)
        send(self._channel, Verdict(job_id, refusal))

    async def _with_images(self, token_ids: Sequence[int], pictures: Pictures, salt: str | None) -> Any:
        """vLLM's arrays, and our own tokens: usage and prompt logprobs count those, and a user's text stays text."""
        prompt = TokensPrompt(
            prompt_token_ids=pictures.bare_ids,
            multi_modal_data={"image": pictures.images},
            multi_modal_uuids={"image": pictures.names},
        )
        if salt:
            prompt["cache_salt"] = salt
        try:
            shown: Any = (await self._engine.renderer.render_cmpl_async([prompt]))[0]
        except (ValueError, VLLMClientError) as error:
            raise ValidationError(f"vLLM refuses the images: {_brief(error)}", param="messages") from error
        if (theirs := shown["prompt_token_ids"]) != list(token_ids):
            places = [_trimmed(place) for place in shown["mm_placeholders"]["image"]]
            starts = find_runs(token_ids, [theirs[place.offset : place.offset + place.length] for place in places])
            moved = [dataclasses.replace(place, offset=start) for place, start in zip(places, starts, strict=True)]
            shown |= {"prompt_token_ids": list(token_ids), "mm_placeholders": {"image": moved}}
        return shown

    async def _stop(self, command: Stop) -> None:
        names = [name for index in command.indices if (name := _name(command.job_id, index)) in self._followers]
        if unfinished := [name for name in names if self._followers.pop(name).cancel()]:
            await self._engine.abort(unfinished)

    async def _follow(self, job_id: int, index: int, outputs: RequestOutputCollector) -> None:
        is_finished = False
        while not is_finished:
            item: Event | OpenLLMException
            try:
                item = _event(index, await outputs.get())
                is_finished = item.finish_reason is not None
            except Exception as error:
                item, is_finished = _failure(error), True
            self._news.append((job_id, item))
            self._send_soon()

    def _send_soon(self) -> None:
        """The followers that a step woke run first, so a step costs one message, however many choices it served."""
        if not self._is_send_due:
            self._is_send_due = True
            asyncio.get_running_loop().call_soon(self._send_step)

    def _send_step(self) -> None:
        news, self._news, self._is_send_due = self._news, [], False
        send(self._channel, Step(news, self._recorder.stats))


def _trimmed(place: PlaceholderRange) -> PlaceholderRange:
    """From the first token that takes a row of the image to the last."""
    if place.is_embed is None:
        return place
    slots = place.is_embed.nonzero().flatten().tolist()
    first, end = slots[0], slots[-1] + 1
    return PlaceholderRange(offset=place.offset + first, length=end - first, is_embed=place.is_embed[first:end])


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _name(job_id: int, index: int) -> str:
    return f"{job_id}/{index}"


def _event(index: int, output: RequestOutput | PoolingRequestOutput) -> Event:
    if not isinstance(output, RequestOutput) or (choice := output.outputs[0]).finish_reason not in _FINISH_REASONS:
        raise GenerationError("vLLM gave up the request: see the log.")
    event = Event(
        index=index,
        token_ids=list(choice.token_ids),
        finish_reason=_FINISH_REASONS[choice.finish_reason],
        num_cached_tokens=output.num_cached_tokens or 0,
    )
    if choice.logprobs:
        event.logprobs = [_likeliest_first(row) for row in choice.logprobs if row]
    if output.prompt_logprobs:
        event.prompt_logprobs = [_likeliest_first(row) if row else None for row in output.prompt_logprobs]
    return event


def _likeliest_first(row: Mapping[int, Logprob]) -> Logprobs:
    return {token_id: row[token_id].logprob for token_id in sorted(row, key=lambda token_id: -row[token_id].logprob)}


def _failure(error: Exception) -> OpenLLMException:
    if isinstance(error, OpenLLMException):
        return error
    summary = str(error).partition("\n")[0]
    return GenerationError(f"vLLM failed while generating: {type(error).__name__}: {summary}")
