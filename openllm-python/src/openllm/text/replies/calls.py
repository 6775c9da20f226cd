"""Reading calls by the description of their format."""

from collections.abc import Mapping, Sequence

from openllm.text.replies.cursor import Cursor, Reading
from openllm.text.replies.formats import CallFormat, Pairs, to_json
from openllm.text.replies.json_calls import read_arguments, read_json_calls
from openllm.text.replies.notation import fill, lead_of, pattern_of
from openllm.text.replies.parameters import Parameter
from openllm.text.replies.reply import Reply
from openllm.text.replies.values import read_literal, typed

_KIND = "function"
"""One of DeepSeek's formats has this word where the other has the name."""


def read_calls(cursor: Cursor, reply: Reply, formats: Sequence[CallFormat]) -> Reading[bool]:
    """Read all the calls that come next. If there is none, leave the text unread."""
    found = False
    while reply.takes_calls:
        for form in formats:
            if (yield from (_read_objects if form.is_json else _read_named)(cursor, reply, form)):
                found = True
                yield from cursor.space()
                break
        else:
            break
    return found


def _read_objects(cursor: Cursor, reply: Reply, form: CallFormat) -> Reading[bool]:
    marker = (form.open + form.head).partition('{"')[0].rstrip("[\n").strip()
    if not (start := (yield from cursor.match(pattern_of(marker)))):
        return False
    if not (yield from read_json_calls(cursor, reply, marked=bool(marker) or reply.is_forced)):
        cursor.put_back(start[0])
        return False
    yield from cursor.match(pattern_of("\n" + form.tail.rpartition("}")[2] + form.close.lstrip("\n]")))
    return True


def _read_named(cursor: Cursor, reply: Reply, form: CallFormat) -> Reading[bool]:
    """A call of a tool that was not offered is passed on too, so that the client can tell the model so."""
    found, before = False, form.open
    while reply.takes_calls and (head := (yield from cursor.match(pattern_of(f"\n{before}{form.head}")))):
        name = head["name"].strip()
        if name not in reply.tools and not (form.lead and name.split() == [name] and name != _KIND):
            cursor.put_back(head[0])
            break
        reply.begin_call(name)
        yield from cursor.space()
        if form.pairs and not (yield from cursor.peek("{")):
            yield from _read_pairs(cursor, reply, form.pairs, form.tail, Parameter(*[reply.tools.get(name, {})] * 2))
        else:
            yield from read_arguments(cursor, reply.arguments)
        yield from cursor.match(pattern_of(f"\n{form.tail}"))
        found, before = True, form.separator or ""
    if found:
        yield from cursor.match(pattern_of(f"\n{form.close}"))
    return found


def _read_pairs(cursor: Cursor, reply: Reply, pairs: Pairs, tail: str, parameters: Parameter) -> Reading[None]:
    """Up to the call's tail. Whatever stands between two arguments is skipped."""
    reply.arguments("{")
    separator, ends = "", tail.split()
    while not (yield from cursor.peek(*ends)) and cursor.unread:
        if (yield from cursor.peek(",", " ")) or not (key := (yield from cursor.match(pattern_of(pairs.key)))):
            yield from cursor.character()
            continue
        reply.arguments(f"{separator}{to_json(key['key'])}: ")
        if pairs.end:
            yield from _read_tagged(cursor, reply, pairs, key.groupdict(), parameters.member(key["key"]), ends[0])
        else:
            reply.arguments(to_json((yield from read_literal(cursor, pairs.quotes[0]))))
        separator = ", "
    if cursor.unread or not cursor.is_cut:
        reply.arguments("}")


def _read_tagged(
    cursor: Cursor, reply: Reply, pairs: Pairs, fields: Mapping[str, str], parameter: Parameter, tail: str
) -> Reading[None]:
    end = fill(pairs.end, fields)
    # Where values have lines of their own, models forget the end, and go on with the next tag.
    next_tags = [pairs.pad + lead_of(pairs.key), pairs.pad + tail] if pairs.pad else []
    ends = [pairs.pad + end, end, *next_tags]
    yield from cursor.take(pairs.pad)
    if is_quoted := bool((yield from cursor.take(pairs.quotes[0]))):
        ends = [pairs.quotes[1] + end]
    is_text = is_quoted or fields.get("is_string") == "true" or fields.get("type") == "string"
    if (is_text or parameter.types == {"string"}) and not (parameter.is_restricted and (yield from cursor.peek('"'))):
        reply.arguments('"')  # Such a value may be a whole file, so it streams.
        found = yield from cursor.until(ends, lambda text: reply.arguments(to_json(text)[1:-1]))
        reply.arguments('"' if found or not cursor.is_cut else "")
    else:
        text, found = yield from cursor.text_until(*ends)
        reply.arguments(to_json(typed(text, parameter, pairs)))
    if found in next_tags:
        cursor.put_back(found)
