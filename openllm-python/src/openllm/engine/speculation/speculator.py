"""Adds guesses to a planned step, from whichever source is likelier to be right."""

from collections import defaultdict

from openllm.engine.scheduler import Scheduler, Work
from openllm.engine.speculation.draft import Drafter
from openllm.engine.speculation.lookup import PromptLookup
from openllm.engine.speculation.pricing import MAX_ROWS, Offer, Pricing

MAX_GUESSES = 11
"""With the token that they follow, twelve rows: a whole number of the CPU kernels' tiles."""


class Speculator:
    def __init__(self, *, prompt_lookup: bool, drafter: Drafter | None = None) -> None:
        self.drafter = drafter
        self.pricing = Pricing()
        self.num_guessed = 0
        self.num_accepted = 0
        self._prompt_lookup = prompt_lookup
        self._lookups: defaultdict[int, PromptLookup] = defaultdict(PromptLookup)

    def propose(self, plan: list[Work], scheduler: Scheduler) -> None:
        to_draft = {}
        for work, offer, count in self._choose(plan):
            count = scheduler.reserve_guesses(work, count)
            if count and offer.time:
                to_draft[work] = count
            elif count:
                work.guesses = self._lookups[work.sequence.id].guess(work.sequence.token_ids, count)
        if self.drafter is not None:
            self.drafter.run(plan, to_draft)

    def record(self, work: Work, num_accepted: int) -> None:
        self.num_guessed += len(work.guesses)
        self.num_accepted += num_accepted
        if self.drafter is not None:
            self.drafter.record(work, num_accepted)

    def release(self, sequence_id: int) -> None:
        self._lookups.pop(sequence_id, None)
        if self.drafter is not None:
            self.drafter.release(sequence_id)

    def _choose(self, plan: list[Work]) -> list[tuple[Work, Offer, int]]:
        num_rows = sum(work.end - work.start for work in plan)
        if num_rows >= MAX_ROWS:
            return []
        offers = {work: offer for work in plan if (offer := self._offer(work)).chances}
        if not offers:
            return []
        counts = self.pricing.allot(list(offers.values()), num_rows)
        return list(zip(offers, offers.values(), counts, strict=True))

    def _offer(self, work: Work) -> Offer:
        sequence = work.sequence
        offer = Offer([], 0.0)
        limit = min(MAX_GUESSES, sequence.guess_until - work.end)
        if limit <= 0 or not sequence.is_decoding:
            return offer
        if self._prompt_lookup:
            lookup = self._lookups[sequence.id]
            lookup.read(sequence.token_ids)
            offer = Offer(lookup.chances(limit), 0.0)
        if self.drafter is not None:
            drafted = Offer(self.drafter.chances(work, limit), self.drafter.cost)
            return max(offer, drafted, key=lambda offer: offer.chances[0] - offer.time if offer.chances else -1)
        return offer
