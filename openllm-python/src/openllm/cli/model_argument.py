"""The MODEL argument, and how it combines with --model-id."""

import click

from openllm.cli.completion import complete_model
from openllm_core import CONFIG_MAPPING

model_argument = click.argument("model", required=False, shell_complete=complete_model)


def chosen_model(model: str | None, model_id: str | None) -> str | None:
    """The model to load. Both may be given where MODEL is a family, as in `opt --model-id facebook/opt-125m`."""
    if model and model_id and model != model_id and model not in CONFIG_MAPPING:
        raise click.UsageError(f"Two models are named, {model!r} and --model-id {model_id!r}. Give one.")
    return model_id or model
