"""The threads that take batches to CTranslate2 and post its tokens to their readers."""

import threading

from openllm.backends.ctranslate.choice import Choice
from openllm.backends.ctranslate.model import NUM_LANES, Model
from openllm.backends.ctranslate.waiting_room import WaitingRoom
from openllm.engine.engine import as_failure
from openllm.engine.sampling.sampler import Floats
from openllm.engine.stream import wake_readers
from openllm.engine.thread import MAX_UNREAD_EVENTS, UNREAD_MESSAGE
from openllm_core.backend import Event
from openllm_core.exceptions import GenerationError, OpenLLMException

_MAX_ROWS_OF_LOGITS = 256
"""CTranslate2 keeps every row of logits until its call returns."""


class Lanes:
    def __init__(self, model: Model, room: WaitingRoom) -> None:
        self._model = model
        self._room = room
        self._threads = [
            threading.Thread(target=self._serve, name="openllm-ctranslate", daemon=True) for _ in range(NUM_LANES)
        ]
        for thread in self._threads:
            thread.start()
        self._thread_ids = {thread.ident for thread in self._threads}
        """Ours, and those on which the library calls back."""

    def close(self) -> None:
        """Let the current steps end, fail what is left and free the model."""
        for choice in self._room.close():
            self._end(choice, GenerationError("The model has been closed."))
        if threading.get_ident() in self._thread_ids:  # a finalizer may run anywhere
            return
        for thread in self._threads:
            thread.join()
        self._model.close()

    def _serve(self) -> None:
        while batch := self._room.next_batch():
            try:
                # A choice whose token was replaced starts again, and keeps its lane.
                while batch := [choice for choice in batch if not choice.is_over]:
                    self._run(batch)
            except Exception as error:
                failure = as_failure(error)
                for choice in batch:
                    self._end(choice, failure)

    def _run(self, batch: list[Choice]) -> None:
        first, lengths = batch[0], [choice.num_tokens for choice in batch]
        num_tokens = max(choice.num_tokens_left for choice in batch)
        self._model.decode(
            [choice.row for choice in batch],
            first.sampling,
            min(num_tokens, _MAX_ROWS_OF_LOGITS) if first.needs_logits else num_tokens,
            lambda row, guess, logits: self._hear(batch[row], guess, logits),
            with_logits=first.needs_logits,
        )
        for choice, length in zip(batch, lengths, strict=True):
            if choice.num_tokens == length:  # It would come back for ever.
                self._end(choice, GenerationError("CTranslate2 gave no output for this prompt: use --backend pt."))

    def _hear(self, choice: Choice, guess: int, logits: Floats | None) -> bool:
        self._thread_ids.add(threading.get_ident())
        if choice.is_over:
            return False
        try:
            event = choice.take(guess, logits)
        except OpenLLMException as error:  # One choice's constraint or bans must not fail the whole batch.
            self._end(choice, as_failure(error))
            return False
        if event.finish_reason:
            self._end(choice, event)
        elif len(choice.mailbox.items) >= MAX_UNREAD_EVENTS * choice.num_siblings:
            self._end(choice, GenerationError(UNREAD_MESSAGE))
        else:
            _post(choice, event)
        return not choice.is_over and event.token_ids == [guess]

    def _end(self, choice: Choice, last: Event | OpenLLMException) -> None:
        if not choice.is_over:
            self._room.leave(choice)  # first, so that a reader who has seen the end finds its place free
            _post(choice, last)


def _post(choice: Choice, item: Event | OpenLLMException) -> None:
    choice.mailbox.items.append(item)
    wake_readers([choice.mailbox])
