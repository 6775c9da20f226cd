"""`openllm start`, `openllm serve` and `openllm start-grpc`."""

from typing import Any

import click

from openllm.cli.flags import GROUP_TITLES, GroupedCommand, given, setting_flags
from openllm.cli.model_argument import chosen_model, model_argument
from openllm.settings import FOR_ONE_MODEL, HTTP_ONLY_SETTINGS, CatalogSettings, ServerSettings
from openllm_core import EngineConfig, GenerationConfig


@click.command(cls=GroupedCommand)
@model_argument
@setting_flags(*GROUP_TITLES)
def start(model: str | None, model_id: str | None, **settings: Any) -> None:
    """Serve a model over HTTP.

    MODEL is a Hugging Face id, a folder, a .gguf file, ollama:NAME or a family name. It is downloaded if need be.
    Generation flags set the defaults for requests.

    \b
      openllm start
      openllm start HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8 --port 8000
    """
    from openllm.server.start import start as run

    run(chosen_model(model, model_id), **given(settings))


@click.command(cls=GroupedCommand, context_settings={"allow_extra_args": True})
@setting_flags(CatalogSettings, ServerSettings, EngineConfig, GenerationConfig, but=FOR_ONE_MODEL)
def serve(**settings: Any) -> None:
    """Serve every stored model at one address.

    A model loads when a request names it, and leaves when it is idle or its room is needed. Engine and generation
    flags apply to every model that they suit, and the file of --models gives single models their own.

    \b
      openllm serve
      openllm serve --models models.toml --memory-budget 12GiB --keep-alive 1h
    """
    for word in click.get_current_context().args:
        meant = f"serve --models {word}" if word.endswith(".toml") else f"start {word}"
        raise click.UsageError(
            f"serve offers every stored model, and takes no argument. Did you mean `openllm {meant}`?"
        )
    from openllm.server.catalog import launch

    launch.serve(**given(settings))


@click.command("start-grpc", cls=GroupedCommand)
@model_argument
@setting_flags(*GROUP_TITLES, but=HTTP_ONLY_SETTINGS)
def start_grpc(model: str | None, model_id: str | None, **settings: Any) -> None:
    """Serve a model over gRPC.

    MODEL and the flags are those of `openllm start`, but for the flags that only HTTP has a use for.

    \b
      openllm start-grpc --port 50051
      openllm query --server-type grpc --endpoint localhost:50051 --chat "Why is the sky blue?"
    """
    from openllm.server.grpc import launch

    launch.start_grpc(chosen_model(model, model_id), **given(settings))
