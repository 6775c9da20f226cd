"""Run by the old client's Python, with a server's address and a prompt. It prints what each call gave, as JSON."""

import asyncio
import json
import sys
from importlib.metadata import version

from openllm_client import AsyncHTTPClient, HTTPClient

address, prompt = sys.argv[1:]
settings = {"max_new_tokens": 12, "temperature": 0}


async def call_async():
    client = AsyncHTTPClient(address, timeout=600)
    return {
        "async_generate": (await client.generate(prompt, **settings)).outputs[0].text,
        "async_stream": [chunk.text async for chunk in client.generate_stream(prompt, **settings)],
    }


client = HTTPClient(address, timeout=600)
results = {
    "version": version("openllm-client"),
    "health": client.health(),
    "model_id": client["model_id"],
    "generate": client.generate(prompt, **settings).outputs[0].text,
    "stream": [chunk.text for chunk in client.generate_stream(prompt, **settings)],
    "stopped": [chunk.text for chunk in client.generate_stream(prompt, stop=["young man, a y"], **settings)],
    "messages": client.helpers.messages([{"role": "user", "content": prompt}], add_generation_prompt=True),
}
print(json.dumps(results | asyncio.run(call_async())))
