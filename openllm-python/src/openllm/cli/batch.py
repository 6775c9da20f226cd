"""`openllm batch`."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from openllm.cli import terminal
from openllm.cli.completion import complete_model
from openllm.cli.failures import SOME_FAILED, debug_in_environment
from openllm.cli.flags import GroupedCommand, given, setting_flags
from openllm.settings import IMAGE_CAPS, ModelSettings, ServerSettings
from openllm_core import GenerationConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.json_files import read_text

if TYPE_CHECKING:
    from openllm import LLM
    from openllm.batch.job import Job, Outcome
    from openllm.batch.progress import Progress

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SERVER_FLAGS = ("served_model_name", "llm_class", *IMAGE_CAPS, "debug")


@click.command(cls=GroupedCommand)
@click.argument("model", shell_complete=complete_model)
@click.argument("source", metavar="INPUT", type=_FILE)
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--prompt", metavar="TEXT", help="What to ask of each row. {name} stands for its cell in that column.")
@click.option("--prompt-file", type=_FILE, help="The same, from a file.")
@click.option("--system", metavar="TEXT", help="The system message to go with the prompt.")
@click.option("--schema", type=_FILE, help="A JSON schema that every answer to the prompt follows.")
@click.option("--restart", is_flag=True, help="Discard the answers of an unfinished run, and begin again.")
@click.option("--progress/--no-progress", default=None, help="Show progress. Unset, only on a terminal.")
@setting_flags(ServerSettings, only=_SERVER_FLAGS, title="Options")
@setting_flags(ModelSettings, EngineConfig, GenerationConfig, but=("model_id", "n"))
def batch(
    model: str,
    source: Path,
    output: Path,
    prompt: str | None,
    prompt_file: Path | None,
    system: str | None,
    schema: Path | None,
    restart: bool,
    progress: bool | None,
    **settings: Any,
) -> int:
    """Answer every row of a file.

    With a prompt, INPUT is a CSV or JSONL file, and OUTPUT gets each row with its answer. Without one, INPUT holds
    requests in OpenAI's batch format. If a run is cut short, the same command goes on where it stopped.

    \b
      openllm batch smollm reviews.csv summaries.csv --prompt "Summarise this review: {review}"
      openllm batch smollm requests.jsonl results.jsonl
    """
    from openllm.batch.progress import open_progress
    from openllm.llm.llm import identity_of
    from openllm.server.process.loading import find_class

    server = ServerSettings.from_env(**given({name: settings.pop(name) for name in _SERVER_FLAGS}))
    if server.debug or debug_in_environment():
        logging.basicConfig()
        logging.getLogger("openllm").setLevel(logging.DEBUG)
    if prompt is not None and prompt_file:
        raise click.UsageError("--prompt and --prompt-file both give the prompt. Give one.")
    if not output.parent.is_dir():
        raise click.UsageError(f"There is no folder {output.parent} for the output. Make it first.")
    job = _job(source, output, read_text(prompt_file).strip() if prompt_file else prompt, system, schema, server)

    with open_progress(output, restart=restart) as state:
        state.take_rows(job.rows())
        state.hold_to(job.identity())
        if not state.tally().num_rows:
            raise ValidationError(f"{source} has no rows.")
        if problem := state.problem_of_all():
            raise ValidationError(f"No row of {source} can be used. {problem}")
        with find_class(server.llm_class)(model, **given(settings)) as llm:
            terminal.show_note(f"Loading {llm.model_id} ...")
            state.hold_to(identity_of(llm))
            llm.load()
            engine = EngineConfig.from_env(**{name: settings[name] for name in ("max_num_seqs", "max_queue")})
            return _run(job, llm, engine, state, output, progress)


def _job(
    source: Path, output: Path, prompt: str | None, system: str | None, schema: Path | None, server: ServerSettings
) -> "Job":
    if prompt is not None:
        from openllm.batch.questions import Questions

        return Questions(source, output, prompt, system, _read_schema(schema) if schema else None)
    from openllm.batch import tables

    if system or schema or {source.suffix.lower(), output.suffix.lower()} & set(tables.SUFFIXES):
        raise click.UsageError('A CSV file, --system and --schema need a prompt, as in --prompt "Translate: {text}".')
    from openllm.batch.requests import Requests

    return Requests(source, server)


def _read_schema(file: Path) -> Mapping[str, Any]:
    try:
        content = json.loads(read_text(file))
    except (RecursionError, ValueError) as error:
        raise ValidationError(f"{file} is not JSON: {error}.") from None
    match content:  # OpenAI's wrappers would pass for schemas that allow anything.
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)} | dict(schema):
            return schema
    raise ValidationError(f"{file} holds no JSON schema, which is an object.")


def _run(job: "Job", llm: "LLM", engine: EngineConfig, state: "Progress", output: Path, is_shown: bool | None) -> int:
    import asyncio

    from tqdm import tqdm

    from openllm.batch.running import answer_all
    from openllm.llm.batches import batch_places

    async def answer() -> int:
        opening, (num_rows, num_done, num_failed, _) = await job.begin(llm), state.tally()
        num_tokens, is_hidden = 0, None if is_shown is None else not is_shown
        # Rows end in bursts, so the time left goes by the mean speed.
        bar = tqdm(total=num_rows, initial=num_done, unit="row", smoothing=0, miniters=1, disable=is_hidden)

        def record(number: int, outcome: "Outcome") -> None:
            nonlocal num_tokens, num_failed
            state.record(number, outcome)
            num_tokens, num_failed = num_tokens + outcome.num_tokens, num_failed + bool(outcome.error)
            speed = num_tokens / (bar.format_dict["elapsed"] or 1)
            bar.set_postfix_str(f"{speed:.0f} tokens/s, {num_failed} failed", refresh=False)
            bar.update()

        with state.writing(opening):
            with bar:
                await answer_all(job, llm, state.pending(), record, batch_places(engine))
            tally, failure = state.tally(), state.first_failure()
        cut = f" The length limit cut {tally.num_cut} of the answers." if tally.num_cut else ""
        terminal.show_note(f"Wrote {output}.{cut}")
        if failure:
            count = f"{tally.num_failed} of {tally.num_rows} rows failed, and {output} has their errors"
            terminal.show_error(f"{count}. {failure}")
        return SOME_FAILED if failure else 0

    try:
        return asyncio.run(answer())
    except BaseException:
        if num_kept := state.tally().num_done:
            terminal.show_note(f"It stopped with {num_kept} of the rows done. The same command goes on from there.")
        raise
