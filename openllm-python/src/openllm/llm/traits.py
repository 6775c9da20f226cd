"""What a model that generates can be asked for, as its tokenizer and its templates tell. No weights are loaded."""

import attrs

from openllm.llm.loader import Loader
from openllm.llm.ollama import OllamaChatFormat
from openllm.llm.pipeline import encode_text
from openllm.llm.request import salted
from openllm.text.infill import InfillFormat
from openllm.text.replies.declared import THOUGHT_FIELDS
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.exceptions import ContextLengthError, ValidationError


@attrs.frozen
class Traits:
    _loader: Loader
    _adapter: str | None

    def tokenizer(self) -> Tokenizer:
        return self._loader.tokenizer()

    def chat_format(self) -> ChatFormat:
        return self._loader.chat_format(self._adapter)

    def chats(self) -> bool:
        """If not, what is asked about its template raises the reason."""
        try:
            self.chat_format()
        except ValidationError:
            return False
        return True

    def template(self) -> str:
        """It is empty for a model that has none."""
        return self.chat_format().source

    def system_text(self) -> str:
        """That of an Ollama model's Modelfile."""
        chat_format = self.chat_format()
        messages = chat_format.system if isinstance(chat_format, OllamaChatFormat) else ()
        return "".join(message["content"] for message in messages)

    def thinks(self) -> bool:
        chat_format = self.chat_format()
        declared = (chat_format.response_template or {}).get("fields", ())
        return bool(chat_format.framing.thought_open) or any(name in declared for name in THOUGHT_FIELDS)

    def sees(self) -> bool:
        """Whether its chats may hold images, on its backend."""
        return self._loader.sight().is_able()

    def check_sees(self) -> None:
        """Raise the reason, if it does not."""
        self._loader.sight().placeholder()

    def count_tokens(self, conversation: Conversation, limit: int) -> int:
        """Those of its prompt. Above the `limit` it may stop counting, and leave images undecoded."""
        prompt = self.chat_format().render(conversation)
        if not prompt.pictures:
            return len(encode_text(self.tokenizer(), prompt, add_special_tokens=True))
        try:
            return len(self._loader.sight().tokenize(prompt, salted(), limit))
        except ContextLengthError:
            return limit + 1

    def fills_gaps(self) -> bool:
        return InfillFormat.find(self.tokenizer()) is not None
