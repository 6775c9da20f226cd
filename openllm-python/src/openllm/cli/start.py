"""`openllm start`."""

from typing import Any

import click

from openllm.cli.flags import GROUP_TITLES, GroupedCommand, given, setting_flags
from openllm.cli.model_argument import chosen_model, model_argument


@click.command(cls=GroupedCommand)
@model_argument
@setting_flags(*GROUP_TITLES)
def start(model: str | None, model_id: str | None, **settings: Any) -> None:
    """Serve a model over HTTP.

    MODEL is a Hugging Face id, a folder, a .gguf file or a family name. It is downloaded if need be.
    Generation flags set the defaults for requests.

    \b
      openllm start
      openllm start HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --port 8000
    """
    from openllm.server import launch

    launch.start(chosen_model(model, model_id), **given(settings))
