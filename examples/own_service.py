"""A model inside a BentoML service of your own. In this folder, run:

    BENTOML_DO_NOT_TRACK=true bentoml serve own_service:Storyteller --host 127.0.0.1

STORY_MODEL names another model.
"""

import os
from collections.abc import AsyncGenerator

import bentoml

import openllm


@bentoml.service
class Storyteller:
    def __init__(self) -> None:
        self.runner = openllm.Runner("smollm", os.environ.get("STORY_MODEL"), init_local=True, temperature=0)

    @bentoml.api
    async def tell(self, opening: str, length: int = 64) -> str:
        output = await self.runner.generate.async_run(opening, max_new_tokens=length)
        return output.outputs[0].text

    @bentoml.api
    async def stream(self, opening: str, length: int = 64) -> AsyncGenerator[str, None]:
        async for delta in self.runner.agenerate_iterator(opening, max_new_tokens=length):
            yield delta.outputs[0].text
