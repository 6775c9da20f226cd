"""`openllm build`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

import openllm
from openllm.cli import terminal
from openllm.cli.flags import GROUP_TITLES, GroupedCommand, Output, given, output_flag, setting_flags
from openllm.cli.model_argument import chosen_model, model_argument
from openllm.settings import NOT_IN_A_BENTO


@click.command(cls=GroupedCommand)
@model_argument
@click.option("--bento-version", metavar="TEXT", help="The Bento's version. Unset, a digest of its contents.")
@click.option("--overwrite", is_flag=True, help="Replace the Bento that has this version.")
@click.option("--containerize", is_flag=True, help="Then have BentoML build a container image of it.")
@click.option("--push", is_flag=True, help="Then have BentoML push it to BentoCloud.")
@output_flag
@setting_flags(*GROUP_TITLES, but=NOT_IN_A_BENTO)
def build(model: str | None, model_id: str | None, output: Output, **flags: Any) -> None:
    """Pack a model and its settings as a Bento, to serve elsewhere.

    MODEL and the flags are those of `openllm start`. The address, TLS and the API key are not packed: they are given
    where the Bento is served.

    \b
      openllm build smollm --quantize int8
      openllm build ./my-model --adapter-id ./my-adapter --bento-version v1 --containerize
    """
    bento = openllm.build(chosen_model(model, model_id), **given(flags))
    tag = str(bento.tag)
    if output == "json":
        models = [each.tag for each in openllm.list_models(tag)]
        click.echo(json.dumps({"tag": tag, "path": bento.path, "models": models}))
    elif output == "porcelain":
        click.echo(tag)
    else:
        click.echo(terminal.harmless(_next_steps(tag, Path(bento.path), has_image=flags["containerize"])))


def _next_steps(tag: str, path: Path, *, has_image: bool) -> str:
    image = (
        f"Run its image:  docker run --rm -p 127.0.0.1:3000:3000 {tag}"
        if has_image
        else f"Make an image:  bentoml containerize --do-not-track {tag}"
    )
    return (
        f"Built {tag} in {shlex.quote(str(path))}\n\n"
        f"  Serve it:       bentoml serve --do-not-track {tag}\n"
        f"  Move it:        bentoml export --do-not-track {tag} bento.tar\n"
        f"  {image}"
    )
