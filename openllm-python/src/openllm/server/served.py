"""A loaded model as a server holds it, over any transport."""

import asyncio

from openllm.llm.llm import LLM, traits_of
from openllm.server.metrics import ModelMetrics
from openllm.text.images.picture import ImageCaps
from openllm_core.schemas import MetadataOutput


class ServedModel:
    def __init__(self, llm: LLM, name: str, memory: int, timeout: float, image_caps: ImageCaps) -> None:
        self.llm = llm
        self.name = name
        self.adapters = llm.adapters
        self.context_length = llm.context_length
        self.takes_images = image_caps.max_count > 0 and llm.supports_generation and traits_of(llm).sees()
        self.metrics = ModelMetrics(name, llm.stats, memory)
        self._timeout = timeout

    @property
    def is_healthy(self) -> bool:
        return self.llm.stats().healthy

    async def close(self) -> None:
        self.metrics.close()
        await asyncio.to_thread(self.llm.close)

    def metadata(self) -> MetadataOutput:
        config = self.llm.config
        return MetadataOutput(
            model_id=self.llm.model_id,
            model_name=config["model_name"],
            backend=self.llm.backend,
            timeout=self._timeout,
            configuration=config.model_dump_json(),
            supports_embeddings=True,
            supports_images=self.takes_images,
            tag=self.llm.tag,
            runner=self.llm.runner_name,
        )
