"""LangChain's text model."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM, LangSmithParams
from langchain_core.outputs import Generation, GenerationChunk, LLMResult

from openllm.integrations.endpoint import Options
from openllm.integrations.fields import STRICT
from openllm.integrations.langchain.base import LanguageModel
from openllm_core.schemas import ChatOutput


class OpenLLM(LanguageModel, BaseLLM):
    """Continues a text as it is, with no chat template. The prompts of a batch run together."""

    model_config = STRICT

    @property
    def _llm_type(self) -> str:
        return "openllm"

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self._named(super()._get_ls_params(stop=stop, **kwargs))

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        options = self._options_for(stop, kwargs)
        return self._result(self._connection.replies(prompts, options), options)

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        options = self._options_for(stop, kwargs)
        return self._result(await self._connection.areplies(prompts, options), options)

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[GenerationChunk]:
        options = self._options_for(stop, kwargs)
        with closing(self._connection.stream(prompt, options)) as deltas:
            for delta in deltas:
                chunk = GenerationChunk(text=delta.text, generation_info=self._info(delta, options))
                if run_manager:
                    run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[GenerationChunk]:
        options = self._options_for(stop, kwargs)
        async with aclosing(self._connection.astream(prompt, options)) as deltas:
            async for delta in deltas:
                chunk = GenerationChunk(text=delta.text, generation_info=self._info(delta, options))
                if run_manager:
                    await run_manager.on_llm_new_token(chunk.text, chunk=chunk)
                yield chunk

    def _result(self, replies: list[ChatOutput], options: Options) -> LLMResult:
        return LLMResult(
            generations=[[Generation(text=reply.text, generation_info=self._info(reply, options))] for reply in replies]
        )

    def _info(self, output: ChatOutput, options: Options) -> dict[str, Any] | None:
        return {**self._ending(output, options), "usage": output.usage.model_dump()} if output.usage else None
