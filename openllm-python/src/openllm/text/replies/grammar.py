"""The grammar of a whole reply, in Lark: free thoughts, and then an answer or calls in the model's own format."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from openllm.text.replies.formats import CallFormat, Pairs, json_type, pair_fields, to_json
from openllm.text.replies.lark_writer import LarkWriter
from openllm.text.replies.parameters import Parameter
from openllm.text.replies.parser import ReplyFormat
from openllm_core.backend import Constraint
from openllm_core.json_schemas import closed, moved

_COMBINE = frozenset(["anyOf", "oneOf", "allOf", "$ref", "patternProperties"])


class ReplyGrammar:
    def __init__(
        self, reply: ReplyFormat, lark: LarkWriter, *, checked: Collection[str], strict: Collection[str]
    ) -> None:
        """The arguments of the `checked` tools keep to their schemas: wholly if `strict`, else as far as can be."""
        self._reply, self._framing = reply, reply.framing
        self._checked, self._strict = checked, strict
        self._lark = lark
        self._arguments: dict[tuple[str, Pairs | None], str] = {}

    def constraint(self, answer: Constraint | None, begun: str, budget: int | None) -> Constraint:
        """`begun` is the start of the answer, with which the prompt ends. The thoughts end after `budget` tokens."""
        lark, framing, reply = self._lark, self._framing, self._reply
        is_free = not (reply.must_call or answer)
        section = f"({lark.text(framing.section)})?" if framing.section else ""
        body = lark.rule(self._free_body() if is_free else self._bound_body(answer, begun))
        if not framing.thought_open or (reply.is_continued and not reply.starts_thinking):
            return lark.constraint(body if reply.is_continued else f"{section} {body}", begun)
        exits = {framing.thought_close: f"{'' if is_free else 'BREAK?'} {section} {body}"}
        if self._strict:  # A trigger makes a call of every mention of its marker, so only these are worth one.
            exits |= self._triggers(reply.calls_in_thoughts)
        thoughts = lark.free_text(exits, may_end=is_free and budget is None, limit=budget)
        if reply.starts_thinking:
            return lark.constraint(thoughts)
        if is_free and not framing.text_opens:
            return lark.constraint(self._free_body({framing.thought_open: thoughts}))
        return lark.constraint(f"{section} (BREAK? {lark.text(framing.thought_open)} {thoughts} | {body})")

    def _bound_body(self, answer: Constraint | None, begun: str) -> str:
        options = [self._all_calls()] if self._reply.calls and not begun else []
        if answer and not self._reply.must_call:
            opening = self._lark.text(self._framing.text_opens[0]) if self._has_sections else ""
            options.append(f"{opening} {self._lark.hole(answer)}")
        return " | ".join(options)

    def _free_body(self, others: Mapping[str, str] | None = None) -> str:
        lark, framing, forms = self._lark, self._framing, self._reply.calls
        if not framing.text_opens:
            bare = [self._bare_calls(form) for form in forms if self._strict and not form.lead]
            text = lark.free_text({**self._triggers(forms), **(others or {})}, may_end=True, has_rivals=bool(bare))
            return " | ".join([text, *bare])
        calls = [self._all_calls()] if forms else []
        section = lark.text(framing.section) if framing.text_close else ""
        after = [*(f"{section} {each}" for each in calls), *filter(None, [lark.text(framing.ending)])]
        text = lark.free_text({framing.text_close or framing.section: lark.optional(after)}, may_end=True)
        if self._has_sections:
            return " | ".join([*calls, f"({' | '.join(map(lark.text, framing.text_opens))}) {text}"])
        return text

    @property
    def _has_sections(self) -> bool:
        """Whether the text is still to be opened."""
        return bool(self._framing.text_opens) and (self._reply.starts_thinking or not self._reply.is_continued)

    def _all_calls(self) -> str:
        forms = self._reply.calls if self._framing.text_opens else self._reply.calls[:1]
        return self._lark.rule(" | ".join(map(self._calls, forms)))

    def _triggers(self, forms: Sequence[CallFormat]) -> dict[str, str]:
        """Watching for a lead that is no token costs time at every token, so only the usual or a strict one is."""
        triggers: dict[str, str] = {}
        for form in forms:
            is_token = self._lark.first_token(form.lead) is not None
            # Text is matched as soon as it can be, so the start of an earlier lead would shut that one out.
            is_taken = any(lead == form.lead if is_token else lead.startswith(form.lead) for lead in triggers)
            if form.lead and not is_taken and (form is forms[0] or self._strict or is_token):
                triggers[form.lead] = self._calls(form, skipped=len(form.lead))
        return triggers

    def _bare_calls(self, form: CallFormat) -> str:
        """An answer may start like such a call, so the grammar takes hold only once a tool is named."""
        lark, rest = self._lark, self._further_calls(form)
        # A lazy match would end before the head's last space, and so forbid it.
        head = form.head.rstrip()
        space = lark.text(form.head[len(head) :])
        heads = {name: lark.lazy(f"SPACE? {lark.text(head, name=form.spelling(name))}") for name in self._reply.tools}
        calls = (f"{start} {space} {self._rest_of_call(form, name)}" for name, start in heads.items())
        return f"({' | '.join(calls)}) {rest}"

    def _calls(self, form: CallFormat, skipped: int = 0) -> str:
        opening = (form.open + form.head)[skipped:]
        if form.pairs and not self._checked:  # The parser mends what a grammar could only forbid.
            heads = " | ".join(self._lark.text(opening.rstrip(), name=name) for name in self._reply.tools)
            if skipped and not form.open:
                again = self._lark.new_name()
                return self._lark.rule(f"({heads}) {self._lark.free_text({form.lead: again}, may_end=True)}", again)
            return f"({heads}) {self._lark.free_text({}, may_end=True)}"
        return self._lark.rule(f"{self._call(form, opening)} {self._further_calls(form)}")

    def _further_calls(self, form: CallFormat) -> str:
        lark = self._lark
        if form.separator is None or not self._reply.parallel:
            return lark.text(form.close)
        further = f"({lark.text(form.separator)} {self._call(form, form.head)})*"
        return f"{further} {lark.text(form.close) or self._after_calls}"

    @property
    def _after_calls(self) -> str:
        """A model that would go on in prose must not be pushed into one more call. The parser ends the reply there."""
        starts = [(form.open + form.head).replace("{name}", "a").lstrip()[:1] for form in self._reply.calls]
        return "GAP?" if any(map(str.isalpha, starts)) else "GAP? PROSE?"

    def _call(self, form: CallFormat, head: str) -> str:
        heads = {name: self._lark.text(head, name=form.spelling(name)) for name in self._reply.tools}
        return self._lark.rule(" | ".join(f"{head} {self._rest_of_call(form, name)}" for name, head in heads.items()))

    def _rest_of_call(self, form: CallFormat, name: str) -> str:
        if (name, form.pairs) not in self._arguments:
            schema = self._reply.tools[name] if name in self._checked else {}
            self._arguments[name, form.pairs] = self._arguments_of(name, schema, form.pairs)
        return f"{self._arguments[name, form.pairs]} {self._lark.text(form.tail)}"

    def _arguments_of(self, name: str, schema: Mapping[str, Any], pairs: Pairs | None) -> str:
        schema = closed({**schema, "type": "object"})
        required = schema.get("required", [])
        is_listed = schema.get("additionalProperties") is False and not _COMBINE & schema.keys()
        if not (pairs and is_listed and isinstance(required, list)):  # Every format's parser takes JSON too.
            return self._json(name, schema, "object")
        # From the last key to the first: what may follow a first argument, and what may be all of them.
        lark, following, whole = self._lark, "", ""
        for key in reversed(schema.get("properties", {})):
            pair = lark.rule(self._pair(name, schema, key, pairs))
            is_optional = key not in required
            whole = lark.rule(f"{pair} {following}" + (f" | {whole}" if is_optional else ""))
            following = lark.rule(f"({lark.text(pairs.separator)} {pair}){'?' * is_optional} {following}")
        return whole

    def _pair(self, name: str, schema: Mapping[str, Any], key: str, pairs: Pairs) -> str:
        lark, parameter = self._lark, Parameter(schema["properties"][key], schema)
        opening, closing = (pairs.pad, pairs.pad) if pairs.end else pairs.quotes
        has_bare_text = bool(pairs.end or opening)

        def pair(kind: str, value: str) -> str:
            return f"{lark.text(pairs.key, exact=False, **pair_fields(key, kind))} {value}"

        end = lark.text(pairs.end, key=key)
        types = parameter.types
        if has_bare_text and parameter.takes_any_text and (pairs.end or types == {"string"}):
            text = lark.free_text({(pairs.end or closing).replace("{key}", key): ""}, may_end=False)
            return pair("string", f"{lark.text(opening, exact=True)} {text}")
        if has_bare_text and types == {"string"} and parameter.choices and not parameter.is_restricted:
            texts = [choice for choice in parameter.choices if json_type(choice) == "string"]
            values = [lark.text(f"{opening}{{name}}{closing}", exact=True, name=text) for text in texts]
            return pair("string", f"({' | '.join(values)}) {end}")
        identity = {"$id": schema["$id"]} if "$id" in schema else {}
        whole = moved(schema, "#/$defs/tool")
        value = self._json(name, {**identity, "allOf": [whole["properties"][key]], "$defs": {"tool": whole}}, None)
        pad = lark.text(pairs.pad, exact=True)
        return pair(min(types - {"null"}, default="object"), f"{pad} {value} {pad} {end}")

    def _json(self, name: str, schema: Mapping[str, Any], kind: str | None) -> str:
        fallback = None if name in self._strict else to_json({"type": kind} if kind else {})
        tool = name if name in self._checked else None
        return self._lark.hole(Constraint("json_schema", json.dumps(schema)), tool, fallback)
