"""What a chat asks for, before any model's template has seen it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from openllm.text.images.picture import DEFAULT_CAPS, ImageCaps, Picture
from openllm.text.templates.content import pictures_in
from openllm.text.templates.messages import Message, check_input, read_messages
from openllm.text.templates.tools import NO_TOOL_USE, Tool, ToolChoice, ToolUse, plan_tool_use
from openllm_core.exceptions import ValidationError

_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt")
_NO_BUDGET = 2**20


@attrs.frozen(kw_only=True)
class Conversation:
    """Checked messages, all else that goes into the prompt, and the tools that the reply may call."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_use: ToolUse = NO_TOOL_USE
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    variables: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def read(
        cls,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_caps: ImageCaps = DEFAULT_CAPS,
    ) -> Self:
        """From OpenAI's shapes. The cost follows their size."""
        check_input(tools, "tools")
        check_input(chat_template_kwargs, "chat_template_kwargs")
        return cls(
            tool_use=plan_tool_use(tools, tool_choice, parallel_tool_calls),
            tools=tools or (),
            messages=read_messages(messages, image_caps),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )

    def __attrs_post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt and continue_final_message exclude each other: set one."
            raise ValidationError(message, param="continue_final_message")
        if not isinstance(self.variables, Mapping) or any(name in self.variables for name in _OUR_VARIABLES):
            message = f"chat_template_kwargs must be a dict, without {', '.join(_OUR_VARIABLES)}."
            raise ValidationError(message, param="chat_template_kwargs")
        budget = self.variables.get("thinking_budget")
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int)):
            raise ValidationError("thinking_budget must be a number of tokens.", param="chat_template_kwargs")

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in pictures_in(message["content"])]

    @property
    def thinking_budget(self) -> int | None:
        """A negative one, as some templates take it, is no limit."""
        budget: int | None = self.variables.get("thinking_budget")
        return budget if budget is not None and 0 <= budget < _NO_BUDGET else None
