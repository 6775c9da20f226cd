"""Reading replies by a checkpoint's own `response_template`, with transformers' parser."""

from collections.abc import Mapping
from typing import Any

from openllm.text.replies.formats import to_json
from openllm.text.replies.parser import ReplyFormat
from openllm.text.replies.reply import Reply
from openllm_core.exceptions import GenerationError, ValidationError
from openllm_core.schemas import ChatOutput

THOUGHT_FIELDS = ("thinking", "reasoning", "reasoning_content")


def check_response_template(template: Mapping[str, Any]) -> None:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(dict(template), prefix="")
    except Exception as error:  # It compiles the file's patterns, which may raise anything.
        message = f"The response_template in the model's tokenizer_config.json is not valid: {error}"
        raise ValidationError(message, param="chat_template") from error


class DeclaredParser:
    """It answers as a `ReplyParser` does. A call comes whole, once its region has closed."""

    def __init__(self, reply_format: ReplyFormat, template: Mapping[str, Any], prompt: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        tools: list[Any] = [{"name": name, "parameters": dict(schema)} for name, schema in reply_format.tools.items()]
        self._parser = ResponseParser(dict(template), prefix=str(prompt), tools=tools)
        self._reply = Reply(reply_format.tools, parallel=reply_format.parallel, is_forced=False)
        self._is_continued = reply_format.is_continued
        self._field: str | None = None
        self._has_words = False
        self.is_over = False

    @property
    def has_calls(self) -> bool:
        return self._reply.num_calls > 0

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> ChatOutput:
        try:
            for event in self._parser.feed(text):
                self._take(event)
            for event in self._parser.finalize()[1] if last else ():
                self._take(event)
        except (ValueError, LookupError, TypeError) as error:
            if not is_cut:
                raise GenerationError(f"The reply does not fit the model's response_template: {error}") from error
        return self._reply.take(last=last)

    def ends_with_answer(self, text: str) -> bool:
        return self._field == "content" and self._reply.answer.endswith(text)

    def _take(self, event: Mapping[str, Any]) -> None:
        reply, field = self._reply, event["field"]
        if field != self._field:
            self._has_words = self._is_continued and self._field is None
            self._field = field
            reply.end_reasoning()
        if event["type"] == "region_close" and field == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                function = call.get("function", call)
                reply.begin_call(str(function["name"]))
                arguments = function.get("arguments") or {}
                reply.arguments(arguments if isinstance(arguments, str) else to_json(arguments))
        elif event["type"] == "region_chunk" and field != "tool_calls":
            text = event["text"] if self._has_words else event["text"].lstrip()
            self._has_words |= bool(text)
            if self.has_calls:
                self.is_over |= bool(text)
            else:
                (reply.reasoning if field in THOUGHT_FIELDS else reply.text)(text)
