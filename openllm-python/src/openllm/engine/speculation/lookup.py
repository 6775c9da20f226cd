"""Prompt lookup: guess that a text which has begun to repeat itself goes on as it did before."""

_LONG_MATCH = 8
_KIND_BY_LENGTH = (0, 0, 0, 1, 2, 2, 2, 2, 3)
_PRIOR_BY_KIND = (0.15, 0.3, 0.5, 0.85)
"""How often a match of 2, 3, 4 to 7, and more tokens goes on, until the sequence itself shows otherwise."""
_LEARNING_RATE = 0.1
_MAX_REPLAY = 32


class PromptLookup:
    """Follows one sequence, at a constant cost for each token.

    It checks its prediction against every token, guessed or not, so it learns how good it is for free.
    """

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # the position after each pair and triple, where last seen
        self._num_read = 2
        self._source = 0
        self._match_length = 0
        self._hit_rates = list(_PRIOR_BY_KIND)

    def read(self, token_ids: list[int]) -> None:
        if len(token_ids) - self._num_read > _MAX_REPLAY:
            self._index(token_ids, len(token_ids) - 1)
        for position in range(self._num_read, len(token_ids)):
            if self._match_length:
                self._check(token_ids[self._source] == token_ids[position])
            triple = tuple(token_ids[position - 2 : position + 1])
            pair = triple[1:]
            if not self._match_length and (source := self._after.get(triple) or self._after.get(pair)):
                self._source = source
                self._match_length = _match_length(token_ids, source, position + 1)
            self._after[triple] = self._after[pair] = self._num_read = position + 1

    def chances(self, limit: int) -> list[float]:
        """For each token that it can guess, the chance that it is right if those before it are."""
        if not self._match_length:
            return []
        lengths = range(self._match_length, self._match_length + min(limit, self._num_read - self._source))
        return [self._hit_rates[_kind(length)] for length in lengths]

    def guess(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[self._source : self._source + count]

    def _check(self, hit: bool) -> None:
        kind = _kind(self._match_length)
        self._hit_rates[kind] += _LEARNING_RATE * (hit - self._hit_rates[kind])
        self._source += 1
        self._match_length = self._match_length + 1 if hit else 0

    def _index(self, token_ids: list[int], end: int) -> None:
        """Take in a prompt at once. How it repeats itself says little about the output."""
        first, second, third = (token_ids[self._num_read - back : end - back] for back in (2, 1, 0))
        after = range(self._num_read + 1, end + 1)
        self._after.update(zip(zip(second, third, strict=True), after, strict=True))
        self._after.update(zip(zip(first, second, third, strict=True), after, strict=True))
        self._num_read = end
        self._match_length = 0


def _kind(match_length: int) -> int:
    return _KIND_BY_LENGTH[min(match_length, _LONG_MATCH)]


def _match_length(token_ids: list[int], earlier_end: int, end: int) -> int:
    length = 2
    while length < min(_LONG_MATCH, earlier_end) and token_ids[earlier_end - length - 1] == token_ids[end - length - 1]:
        length += 1
    return length
