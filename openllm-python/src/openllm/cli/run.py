"""`openllm run`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from openllm.cli import terminal
from openllm.cli.failures import debug_in_environment
from openllm.cli.flags import GroupedCommand, Output, given, output_flag, setting_flags
from openllm.cli.images import image_at, image_flag
from openllm.cli.model_argument import chosen_model, model_argument
from openllm.cli.session import ChatSession
from openllm.llm.llm import LLM
from openllm.settings import ModelSettings, ServerSettings
from openllm.text.images.picture import read_picture
from openllm_core import GenerationConfig
from openllm_core.engine_config import EngineConfig

_FOR_SERVERS_ONLY = ("embedding_model", "rerank_model", "max_num_seqs", "max_queue", "n")


@click.command(cls=GroupedCommand)
@model_argument
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option("--system", metavar="TEXT", help="The system message. Unset, the model's own.")
@image_flag
@output_flag
@setting_flags(ServerSettings, only=["debug"], title="Options")
@setting_flags(ModelSettings, EngineConfig, GenerationConfig, but=_FOR_SERVERS_ONLY)
def run(
    model: str | None,
    words: Sequence[str],
    model_id: str | None,
    system: str | None,
    images: Sequence[str],
    output: Output,
    debug: bool | None,
    **settings: Any,
) -> None:
    """Chat with a model in the terminal, or get one answer.

    With a PROMPT, or with text piped in, it answers once. With both, the text follows the prompt.

    \b
      openllm run
      openllm run smollm "Why is the sky blue?"
      cat notes.txt | openllm run smollm "Summarise this."
      openllm run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image photo.jpg
    """
    _refuse_a_prompt_for_a_model(model)
    pictures = [read_picture(image_at(text)) for text in images]
    prompt = "\n\n".join(filter(None, ["" if list(words) == ["-"] else " ".join(words), terminal.read_pipe()]))
    is_chat = not words and terminal.is_terminal(sys.stdin)
    if not is_chat and not prompt.strip():
        raise click.UsageError('There is no prompt. Give one, as in `openllm run smollm "Hello"`, or pipe it in.')
    if is_chat and output != "pretty":
        raise click.UsageError(f"--output {output} is for one answer. Give a PROMPT, or pipe one in.")
    if debug or debug_in_environment():
        logging.basicConfig()
        logging.getLogger("openllm").setLevel(logging.DEBUG)

    with LLM(chosen_model(model, model_id), n=1, **given(settings)) as llm:
        session = ChatSession(llm, system)
        session.attach(pictures)
        terminal.show_note(f"Loading {llm.model_id} ...")
        llm.load()
        if is_chat:
            from openllm.cli.chat import chat

            chat(session)
        elif output == "json":
            click.echo(session.whole_answer(session.question([prompt])).model_dump_json())
        else:
            session.show_answer(session.question([prompt]), is_exact=output == "porcelain")


def _refuse_a_prompt_for_a_model(model: str | None) -> None:
    if model and " " in model and "/" not in model and not Path(model[:255]).exists():
        raise click.UsageError(
            f"There is no folder {model[:60]!r}. If that is your prompt, name a model first: "
            '`openllm run smollm "..."`.'
        )
