"""The prompt of `openllm run`, and its slash commands."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from openllm.cli import terminal
from openllm.cli.images import image_at, split_at_images
from openllm.cli.sampling import read_assignments
from openllm.cli.session import ChatSession
from openllm.text.images.picture import Picture, read_picture
from openllm.text.templates.content import pictures_in
from openllm_core import GenerationConfig
from openllm_core.exceptions import NotFoundError, OpenLLMException, ValidationError
from openllm_core.settings import fields_of
from openllm_core.suggestions import did_you_mean

# Not `/etc/hosts is empty`, which is a message.
_COMMAND = re.compile(r"(?P<name>/[\w?]*)(\s+(?P<argument>.*))?", re.DOTALL)
_SYNONYMS = {"/?": "/help", "/": "/help", "/bye": "/exit", "/quit": "/exit"}

_KEYS = {
    "Ctrl-C": "Stop the answer, or clear the line.",
    "Ctrl-D": "Leave.",
    "Alt-Enter": "Begin a new line. Pasted lines stay one message.",
    "Up, Down": "Recall what you typed.",
}


def chat(session: ChatSession) -> None:
    editor = _make_session()
    terminal.show_note("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the rest.")
    while True:
        try:
            _respond(session, _read_line(editor))
        except EOFError:
            return
        except KeyboardInterrupt:
            terminal.show_note("Stopped.")
        except OpenLLMException as error:
            terminal.show_error(str(error))


def _make_session() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    fields = {f"{name}=" for name in fields_of(GenerationConfig)}
    arguments = {"/set": fields, "/image": PathCompleter(expanduser=True)}
    return PromptSession(
        ">>> ",
        prompt_continuation="... ",
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),  # with the answers piped on, the prompt stays on the screen
        completer=NestedCompleter.from_nested_dict({**dict.fromkeys(COMMANDS), **arguments}),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
    )


def _read_line(editor: PromptSession[str]) -> str:
    try:
        return editor.prompt()
    except KeyboardInterrupt:
        if not editor.default_buffer.text:
            terminal.show_note("Ctrl-D or /exit leaves.")
        return ""


def _respond(session: ChatSession, line: str) -> None:
    if command := _COMMAND.fullmatch(line.rstrip()):
        name = _SYNONYMS.get(command["name"], command["name"])
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or " /help lists them. To send this as a message, put a space first."
            raise NotFoundError(f"There is no command {name}.{hint}")
        COMMANDS[name].act(session, command["argument"] or "")
    elif line.strip():
        _ask(session, line)


def _ask(session: ChatSession, line: str) -> None:
    named = split_at_images(line) if session.sees else [line]
    pieces = [piece if isinstance(piece, str) else read_picture(piece) for piece in named]
    pictures = [piece for piece in pieces if isinstance(piece, Picture)]
    if len(pictures) == len(pieces):
        _attach(session, pictures)
        return
    for picture in pictures:
        terminal.show_note(f"Looking at {picture.name}.")
    question = session.question(pieces)
    try:
        session.show_answer(question)
    finally:
        if pictures_in(question) and not any(asked is question for asked, _ in session.turns):
            terminal.show_note("A message with no answer is forgotten, and so are its images: add them again.")
    click.echo()


def _add_image(session: ChatSession, argument: str) -> None:
    if argument in ("", "-"):
        raise ValidationError("Name the image's file, as in /image photo.jpg.")
    named = split_at_images(argument)
    files = [image_at(argument)] if any(isinstance(piece, str) for piece in named) else named
    _attach(session, [*map(read_picture, files)])


def _attach(session: ChatSession, pictures: list[Picture]) -> None:
    session.attach(pictures)
    for picture in pictures:
        terminal.show_note(f"{picture.name} goes with your next message.")


def _clear(session: ChatSession, argument: str) -> None:
    session.turns.clear()
    session.attached.clear()
    terminal.show_note("The conversation is forgotten.")


def _retry(session: ChatSession, argument: str) -> None:
    if not session.turns:
        raise ValidationError("There is no answer to replace yet. Ask something first.")
    question, _ = session.turns.pop()
    session.show_answer(question)
    click.echo()


def _set(session: ChatSession, argument: str) -> None:
    try:
        words = shlex.split(argument)
    except ValueError as error:
        raise ValidationError(f"{error}. Write /set name=value, with quotes around a value that has spaces.") from error
    is_name_then_value = len(words) == 2 and "=" not in words[0]
    overrides = session.overrides | read_assignments(["=".join(words)] if is_name_then_value else words)
    if overrides.get("n", 1) > 1:
        raise ValidationError("A chat shows one answer at a time. /retry gives another.")
    session.llm.config.generation_config.updated(**overrides)
    session.overrides = overrides
    shown = ", ".join(f"{name}={value}" for name, value in overrides.items())
    terminal.show_note(shown or "Nothing is set. Try /set temperature=0.")


def _set_system(session: ChatSession, argument: str) -> None:
    session.system = argument or None
    terminal.show_note("The system message is set." if argument else "The system message is the model's own.")


def _help(session: ChatSession, argument: str) -> None:
    rows = {f"{name} {command.argument}": command.description for name, command in COMMANDS.items()} | _KEYS
    click.echo("".join(f"  {usage:18}{description}\n" for usage, description in rows.items()))


def _exit(session: ChatSession, argument: str) -> None:
    raise EOFError


class SlashCommand(NamedTuple):
    act: Callable[[ChatSession, str], None]
    description: str
    argument: str = ""


COMMANDS: Mapping[str, SlashCommand] = {
    "/clear": SlashCommand(_clear, "Forget the conversation."),
    "/image": SlashCommand(_add_image, "Add an image to your next message. A path within a message does too.", "FILE"),
    "/retry": SlashCommand(_retry, "Replace the last answer."),
    "/set": SlashCommand(_set, "Change generation fields, as in /set temperature=0.", "NAME=VALUE"),
    "/system": SlashCommand(_set_system, "Set the system message, or go back to the model's own.", "[TEXT]"),
    "/help": SlashCommand(_help, "Show this list."),
    "/exit": SlashCommand(_exit, "Leave."),
}
