"""A batch that asks one question of each row of a table, and writes the answer beside the row."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from openllm.batch import json_lines, tables
from openllm.batch.columns import hint_for, places_of, unused_name
from openllm.batch.job import Outcome, Row
from openllm.batch.template import PromptTemplate
from openllm.llm.llm import LLM
from openllm_core.exceptions import OpenLLMException, ValidationError
from openllm_core.json_schemas import closed

_MOST_COLUMNS = 16384
"""As in Excel. The keys of a JSONL file are held in memory, and each line could bring new ones."""


class _Objects:
    """A JSONL file, read as a `Table` is."""

    delimiter = ","

    def __init__(self, path: Path) -> None:
        self._path = path
        self.columns: dict[str, str] = {}

    def rows(self) -> Iterator[Row]:
        for row in json_lines.read_json_lines(self._path):
            self.columns.update((key, key) for key in row.data)
            if len(self.columns) > _MOST_COLUMNS:
                raise ValidationError(f"The objects in {self._path} have over {_MOST_COLUMNS} different keys.")
            yield row

    def text_of(self, row: Row, name: str) -> str:
        keys = list(row.data)
        match places_of(name, keys):
            case [place]:
                return _text(row.data[keys[place]])
            case []:
                raise ValidationError(f"Line {row.line} has no key for {{{name}}}.{hint_for(name, keys)}")
            case _:
                raise ValidationError(f"Line {row.line} has several keys that could be {{{name}}}.")


class Questions:
    def __init__(
        self, path: Path, output: Path, prompt: str, system: str | None, schema: Mapping[str, Any] | None
    ) -> None:
        self.path = path
        self._templates = {"system": PromptTemplate(system)} if system else {}
        self._templates["user"] = PromptTemplate(prompt)
        self._names = [name for template in self._templates.values() for name in template.names]
        if not self._names:
            raise ValidationError('The prompt uses no column. Name one in braces, as in "Translate: {text}".')
        self._is_csv = _is_table(output)
        self._source = tables.Table(path, self._names) if _is_table(path) else _Objects(path)
        is_for_tabs = output.suffix.lower() != ".csv"
        self._delimiter = "\t" if is_for_tabs else ";" if self._source.delimiter == ";" else ","
        self._schema = None if schema is None else closed(schema)
        self._properties = _listed_properties(self._schema) if self._schema and self._is_csv else []

    def identity(self) -> Mapping[str, str]:
        return {
            "the prompt": repr({role: template.text for role, template in self._templates.items()}),
            "the schema": json.dumps(self._schema),
            "the input's header": repr((self._source.columns, self._delimiter)),
        }

    def rows(self) -> Iterator[Row]:
        for row in self._source.rows():
            yield row._replace(problem=row.problem or self._problem_of(row))

    async def begin(self, llm: LLM) -> str:
        if len(llm.adapters) > 1:
            raise ValidationError("A prompt is answered with one adapter. Give --adapter-id once.")
        self._llm = llm
        self._options: dict[str, Any] = {"adapter_name": next(iter(llm.adapters), None)}
        if self._schema is not None:
            self._options["response_format"] = {"type": "json_schema", "json_schema": {"schema": self._schema}}
        trial = [{"role": role, "content": each.fill(lambda name: "?")} for role, each in self._templates.items()]
        await (await llm.open_chat(trial, **self._options)).aclose()

        self._added: list[str] = []
        for name in (*(self._properties or ["answer"]), "finish_reason", "error"):
            self._added.append(unused_name(name, {*self._source.columns, *self._added}))
        if not self._is_csv:
            return ""
        # Without the byte-order mark, Excel reads the file in the system's legacy encoding.
        return "\ufeff" + tables.csv_line([*self._source.columns.values(), *self._added], self._delimiter)

    async def answer(self, row: Row) -> Outcome:
        messages = [
            {"role": role, "content": template.fill(lambda name: self._source.text_of(row, name))}
            for role, template in self._templates.items()
        ]
        reply = await self._llm.achat(messages, **self._options)
        is_cut, error = reply.finish_reason == "length", None
        if self._schema is None:
            answer = reply.text
        elif is_cut or reply.stop_reason:
            answer, cause = None, "the length limit" if is_cut else "a stop string"
            error = f"The answer was cut at {cause}, before its JSON ended: {reply.text[:200]}"
        else:
            answer = reply.parsed
        text = self._record(row, answer, reply.finish_reason, error)
        return Outcome(text, error, len(reply.token_ids), is_cut)

    def failure(self, row: Row, error: Exception) -> Outcome:
        message = str(error) if isinstance(error, OpenLLMException) else f"{type(error).__name__}: {error}"
        return Outcome(self._record(row, None, None, message), message)

    def _problem_of(self, row: Row) -> str | None:
        try:
            texts = [self._source.text_of(row, name) for name in self._names]
        except ValidationError as error:
            return str(error)
        return None if any(map(str.strip, texts)) else f"Line {row.line} has no text for {{{self._names[0]}}}."

    def _record(self, row: Row, answer: Any, finish_reason: str | None, error: str | None) -> str:
        answers = [(answer or {}).get(name) for name in self._properties] or [answer]
        values = row.data | dict(zip(self._added, [*answers, finish_reason, error], strict=True))
        if not self._is_csv:
            return json_lines.json_line(values)
        cells = (_text(values.get(key)) for key in (*self._source.columns, *self._added))
        return tables.csv_line(cells, self._delimiter)


def _is_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in (*tables.SUFFIXES, *json_lines.SUFFIXES):
        cure = 'Save a workbook as "CSV UTF-8".' if suffix.startswith((".xls", ".ods")) else "Rename it."
        raise ValidationError(f"{path} does not end in .csv, .tsv or .jsonl. {cure}")
    return suffix in tables.SUFFIXES


def _listed_properties(schema: Mapping[str, Any]) -> list[str]:
    """Each gets a column, if an answer can hold nothing else."""
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    properties = schema.get("properties")
    return list(properties) if schema.get("type") == "object" and is_closed and isinstance(properties, dict) else []


def _text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
