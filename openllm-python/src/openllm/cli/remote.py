"""`openllm query` and `openllm embed`, which call a running server."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import click

from openllm.cli import terminal
from openllm.cli.flags import Function, GroupedCommand, Output, output_flag
from openllm.cli.images import image_at, image_flag
from openllm.cli.sampling import complete_assignment, read_assignments
from openllm.cli.tables import show_table
from openllm_client import GrpcClient, HTTPClient
from openllm_client.options import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from openllm_client.sync_client import Client
from openllm_core import ChatOutput, CompletionChunk, EmbeddingsOutput, GenerationOutput
from openllm_core.exceptions import ValidationError

CLIENTS: Mapping[str, type[HTTPClient | GrpcClient]] = {"http": HTTPClient, "grpc": GrpcClient}
"""The client for each value of --server-type."""

Reply = GenerationOutput | ChatOutput

_NUM_VALUES_SHOWN = 4


def address_flags(function: Function) -> Function:
    api_key = click.option("--api-key", help="The server's key. Unset, OPENLLM_API_KEY.")
    endpoint = click.option(
        "--endpoint", metavar="URL", help=f"The server. Unset, OPENLLM_ENDPOINT or {DEFAULT_ADDRESS}."
    )
    return endpoint(api_key(function))


def server_flags(function: Function) -> Function:
    for add_flag in [
        click.option("--model", metavar="NAME", help="The model to ask, where the server has several."),
        click.option(
            "--server-type",
            type=click.Choice(list(CLIENTS)),
            metavar="|".join(CLIENTS),
            default="http",
            help="The protocol that the server speaks. [default: http]",
        ),
        click.option(
            "--timeout",
            type=float,
            metavar="SECONDS",
            default=DEFAULT_TIMEOUT,
            help=f"Give up when the server is silent this long. [default: {DEFAULT_TIMEOUT:g}]",
        ),
    ]:
        function = add_flag(function)
    return address_flags(function)


@click.command(cls=GroupedCommand)
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template.")
@image_flag
@server_flags
@click.option(
    "--sampling-params",
    metavar="K=V",
    multiple=True,
    shell_complete=complete_assignment,
    help="A generation field, such as temperature=0. Repeatable.",
)
@click.option("--adapter-name", metavar="NAME", help="One of the server's adapters.")
@click.option("--stream/--no-stream", default=None, help="Print the text as it comes. Unset, on but for JSON.")
@output_flag
def query(
    words: Sequence[str],
    chat: bool,
    images: Sequence[str],
    endpoint: str | None,
    api_key: str | None,
    timeout: float,
    server_type: str,
    model: str | None,
    sampling_params: Sequence[str],
    adapter_name: str | None,
    stream: bool | None,
    output: Output,
) -> None:
    """Have a running server continue a prompt, or answer it.

    With no PROMPT, or with -, it is read from standard input. --image implies --chat.

    \b
      openllm query --chat "Why is the sky blue?"
      openllm query "Once upon a time" --sampling-params max_new_tokens=20
    """
    try:
        fields = read_assignments(sampling_params) | {"adapter_name": adapter_name}
    except ValidationError as error:
        raise click.UsageError(f"--sampling-params: {error}") from error
    files = [image_at(text) for text in images]
    chat = chat or bool(files)
    prompt = terminal.read_pipe() if _means_the_pipe(words) else " ".join(words)
    if not prompt:
        raise click.UsageError('There is no prompt. Give one, as in `openllm query "Hello"`, or pipe it in.')
    is_streamed = output != "json" if stream is None else stream
    with (
        CLIENTS[server_type](endpoint, timeout, api_key=api_key, model=model) as client,
        closing(_ask(client, prompt, files, fields, is_chat=chat, is_streamed=is_streamed)) as replies,
    ):
        if output == "json":
            for reply in replies:
                click.echo(reply.model_dump_json())
        elif not _show_text(replies, output) and not chat:
            terminal.show_note("The model found nothing to add. To ask it a question, pass --chat.")


def _means_the_pipe(arguments: Sequence[str]) -> bool:
    return list(arguments) in ([], ["-"])


def _ask(
    client: Client,
    prompt: str,
    images: Sequence[object],
    fields: Mapping[str, Any],
    *,
    is_chat: bool,
    is_streamed: bool,
) -> Generator[Reply, None, None]:
    """The reply's deltas, or the whole of it as one."""
    if is_chat:
        messages = [{"role": "user", "content": prompt, **({"images": images} if images else {})}]
        yield from client.chat_iterator(messages, **fields) if is_streamed else [client.chat(messages, **fields)]
    else:
        yield from client.generate_iterator(prompt, **fields) if is_streamed else [client.generate(prompt, **fields)]


def _show_text(replies: Iterable[Reply], output: Output) -> bool:
    """Return whether there was any."""
    writer = terminal.TextWriter(is_exact=output == "porcelain")
    texts: defaultdict[int, str] = defaultdict(str)
    try:
        for reply in replies:
            if isinstance(reply, ChatOutput):
                writer.write_thought(reply.reasoning or "")
            chunks: Sequence[ChatOutput | CompletionChunk] = [reply] if isinstance(reply, ChatOutput) else reply.outputs
            for chunk in chunks:
                texts[chunk.index] += chunk.text
                if chunk.index == 0:  # choices arrive interleaved, so only one can be shown as it comes
                    writer.write(chunk.text)
        for index in range(1, len(texts)):
            writer.write((f"\n\n[choice {index + 1}]\n" if output == "pretty" else "\0") + texts[index])
    finally:
        writer.end_line()
    return any(texts.values())


@click.command(cls=GroupedCommand)
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@server_flags
@output_flag
def embed(
    texts: Sequence[str],
    endpoint: str | None,
    api_key: str | None,
    timeout: float,
    server_type: str,
    model: str | None,
    output: Output,
) -> None:
    """Get embeddings from a running server.

    With no TEXT, or with -, each line of standard input that is not blank is a text.

    \b
      openllm embed "a cat" "a kitten" --output json
    """
    if _means_the_pipe(texts):
        texts = [line.strip() for line in terminal.read_pipe().split("\n") if line.strip()]
    if not texts:
        raise click.UsageError('There is no text. Give some, as in `openllm embed "a cat"`, or pipe in one a line.')
    with CLIENTS[server_type](endpoint, timeout, api_key=api_key, model=model) as client:
        _show_embeddings(texts, client.embed(texts), output)


def _show_embeddings(texts: Sequence[str], result: EmbeddingsOutput, output: Output) -> None:
    if output == "json":
        click.echo(result.model_dump_json())
    elif output == "porcelain":
        for vector in result.embeddings:
            click.echo("\t".join(map(str, vector)))
    else:
        rows = [
            [_excerpt(text), str(len(vector)), " ".join(f"{x:+.4f}" for x in vector[:_NUM_VALUES_SHOWN]) + " ..."]
            for text, vector in zip(texts, result.embeddings, strict=True)
        ]
        show_table(["TEXT", "SIZE", "VECTOR"], rows)
        terminal.show_note("--output json or porcelain gives the whole vectors.")


def _excerpt(text: str, width: int = 32) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else line[: width - 3] + "..."
