"""What the clients send, and what each must get back. A request raises `WrongAnswerError` if it gets anything else."""

import contextlib
import itertools
import json
import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import httpx

from openllm_client.sse import EventParser
from tools.race import Json, passage

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
OVERLONG = b'{"prompt": "%s", "stream": true}' % (b"word " * 40_000)
"""Short enough to be tokenized before it is refused."""
BAD_REQUESTS: Sequence[tuple[int, bytes]] = [
    (400, b'{"prompt": "cut off'),
    (400, b'{"prompt": [-1]}'),
    (400, b'{"prompt": "a", "temperature": "warm"}'),
    (400, b'{"prompt": "a", "n": 1000000}'),
    (400, b'{"prompt": "a", "logit_bias": {"99999999": 1}}'),
    (400, b'{"prompt": "a", "structured_outputs": {"regex": "("}}'),
    (400, OVERLONG),
    (400, b"[" * 10_000),
    (404, b'{"prompt": "a", "model": "no such adapter"}'),
]


class WrongAnswerError(Exception):
    """The server answered, and not as it should."""


@dataclass(frozen=True)
class Case:
    path: str
    body: Json
    text: str
    """What the server answered when it had nothing else to do."""


def make_cases(http: httpx.Client, rng: random.Random, adapters: Sequence[str], num_cases: int) -> list[Case]:
    """Seeded requests, one in eight with a long prompt. Half of those start alike, so that they share blocks."""
    shared, cases = passage(rng, 300), []
    for number in range(num_cases):
        prompt = passage(rng, rng.randint(4, 60))
        if number % 8 == 0:
            prompt = f"{shared if number % 16 else passage(rng, rng.randint(300, 900))} {prompt}"
        path = rng.choice([COMPLETIONS, CHAT])
        body: Json = {"prompt": prompt} if path == COMPLETIONS else {"messages": [{"role": "user", "content": prompt}]}
        # Admission leaves room for prompts, so only replies that outgrow theirs force a preemption.
        num_tokens = 256 if number % 8 == 1 else rng.choice([16, 32, 96])
        body |= {"max_tokens": num_tokens, "temperature": 1, "seed": number, "ignore_eos": True}
        if number % 3 == 0:
            body["model"] = rng.choice(adapters)
        cases.append(Case(path, body, ask(http, path, body)))
    if len({case.text for case in cases}) < num_cases:
        raise SystemExit("Two requests have one answer, so a mix-up would not show. Give another --seed.")
    return cases


@dataclass(frozen=True)
class Caller:
    http: httpx.Client
    rng: random.Random
    cases: Sequence[Case]

    def pick(self) -> Callable[[], None]:
        weights = {self.plain: 5, self.stream: 6, self.schema: 3, self.bad_input: 2}
        weights |= {self.hang_up_in_stream: 2, self.hang_up_waiting: 2}
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def warm_up(self) -> None:
        """The allocator keeps, for each of the server's threads, the memory of the longest prompt that it has read."""
        expect(self.http.post(COMPLETIONS, content=OVERLONG).status_code, 400)

    def plain(self) -> None:
        case = self.rng.choice(self.cases)
        expect(ask(self.http, case.path, case.body), case.text)

    def stream(self) -> None:
        case = self.rng.choice(self.cases)
        expect("".join(pieces(self.http, case)), case.text)

    def schema(self) -> None:
        """A prompt and a schema that were never seen before, so that no cache may grow with them."""
        ticket = f"{self.rng.getrandbits(32):x}"
        fields = {"ticket": {"const": ticket}, "urgent": {"type": "boolean"}}
        schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        body: Json = {"prompt": passage(self.rng, 30), "max_tokens": 200, "structured_outputs": {"json": schema}}
        body["model"] = self.rng.choice(self.cases).body.get("model")
        expect(json.loads(ask(self.http, COMPLETIONS, body))["ticket"], ticket)

    def bad_input(self) -> None:
        status, content = self.rng.choice(BAD_REQUESTS)
        reply = self.http.post(COMPLETIONS, content=content)
        expect((reply.status_code, "message" in reply.json()["error"]), (status, True))

    def hang_up_in_stream(self) -> None:
        case = self.rng.choice(self.cases)
        with contextlib.closing(pieces(self.http, case)) as stream:
            start = "".join(itertools.islice(stream, self.rng.randint(1, 12)))
        expect(start, case.text[: len(start)])

    def hang_up_waiting(self) -> None:
        """While the request is queued, or read, or half answered."""
        case, patience = self.rng.choice(self.cases), httpx.Timeout(60, read=self.rng.uniform(0.01, 10))
        with contextlib.suppress(httpx.ReadTimeout):
            expect(text_of(self.http.post(case.path, json=case.body, timeout=patience).json()), case.text)


def ask(http: httpx.Client, path: str, body: Json) -> str:
    return text_of(http.post(path, json=body).json())


def pieces(http: httpx.Client, case: Case) -> Generator[str, None, None]:
    with http.stream("POST", case.path, json=case.body | {"stream": True}) as reply:
        expect(reply.status_code, 200)
        parser = EventParser()
        for data in (data for chunk in reply.iter_bytes() for data in parser.feed(chunk)):
            if data == b"[DONE]":
                return
            yield text_of(json.loads(data))
    raise WrongAnswerError("a stream without its end")


def text_of(reply: Json) -> str:
    if "choices" not in reply:
        raise WrongAnswerError(f"{reply}")
    (choice,) = reply["choices"]
    return str(choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or "")


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongAnswerError(f"{got!r} in place of {wanted!r}")
