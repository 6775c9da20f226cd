"""The reading half of `with_structured_output`."""

from operator import itemgetter
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough


class WholeReplyParser(BaseCumulativeTransformOutputParser[Any]):
    """LangChain's parsers close JSON that a limit has cut, and would pass half an answer off as a whole one."""

    parser: BaseCumulativeTransformOutputParser[Any]

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        first = result[0]
        reason = first.message.response_metadata.get("finish_reason") if isinstance(first, ChatGeneration) else None
        if reason == "length":
            raise OutputParserException("The reply was cut before its end: raise max_tokens.", llm_output=first.text)
        return self.parser.parse_result(result, partial=partial and reason is None)

    def parse(self, text: str) -> Any:
        return self.parser.parse(text)


def with_parser(
    model: Runnable[LanguageModelInput, AIMessage], parser: BaseCumulativeTransformOutputParser[Any], include_raw: bool
) -> Runnable[LanguageModelInput, Any]:
    whole = WholeReplyParser(parser=parser)
    if not include_raw:
        return model | whole
    parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | whole, parsing_error=lambda _: None)
    failed = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=model) | parsed.with_fallbacks([failed], exception_key="parsing_error")
