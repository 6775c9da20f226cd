"""Get an object from a model, and a call of a function. Run: python examples/structured_output.py [MODEL]"""

import json
import sys
from typing import Literal

import pydantic

import openllm


class Review(pydantic.BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: int = pydantic.Field(ge=1, le=5)


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}

with openllm.LLM(*sys.argv[1:], temperature=0) as llm:
    print(repr(llm.chat("Rate this review as JSON: A wonderful film!", response_format=Review).parsed))

    reply = llm.chat("Is it raining in Oslo?", tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    for call in reply.tool_calls:
        print(call.name, json.loads(call.arguments))
