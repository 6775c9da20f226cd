"""What LangChain's chat model and its text model have in common."""

from typing import Any

from langchain_core.language_models import LangSmithParams

from openllm.integrations.endpoint import Options
from openllm.integrations.fields import Generating
from openllm_core.schemas import ChatOutput


class LanguageModel(Generating):
    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache is keyed by these."""
        return {"endpoint": self.location, **self._options_with({})}

    def _options_for(self, stop: list[str] | None, keywords: Options) -> dict[str, Any]:
        # `stream` tells LangChain which of our methods to call, and it passes that on.
        return self._options_with({**keywords, "stop": stop, "stream": None})

    def _ending(self, output: ChatOutput, options: Options) -> dict[str, Any]:
        """LangChain joins the strings of a stream's metadata, so only its last chunk has any."""
        if output.finish_reason is None:
            return {}
        return {"finish_reason": output.finish_reason, "model_name": self._connection.model_name(options)}

    def _named(self, params: LangSmithParams) -> LangSmithParams:
        """For callbacks. LangChain guesses the provider from the class's name, and knows the model only if set."""
        return {"ls_model_name": self.location, **params, "ls_provider": "openllm"}

    def get_token_ids(self, text: str) -> list[int]:
        """By the model's own tokenizer, where LangChain would download GPT-2's."""
        tokenize = getattr(self, "custom_get_token_ids", None) or self._endpoint.tokenize
        return tokenize(text)
