"""A step's chunks, laid end to end as one run of rows."""

from collections.abc import Sequence

from openllm.runners.step import Chunk


class Layout:
    """Chunks of one adapter lie side by side, so that each LoRA works on one slice of rows."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.placed: list[tuple[int, Chunk]] = []
        """Each chunk with its first row, in the rows' order."""
        self.adapter_rows: dict[str, slice] = {}
        self.has_images = any(chunk.images for chunk in chunks)
        ends = [0] * len(chunks)
        for index, chunk in sorted(enumerate(chunks), key=lambda pair: pair[1].adapter or ""):
            row = len(self.token_ids)
            self.placed.append((row, chunk))
            self.token_ids += chunk.token_ids
            self.positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            ends[index] = len(self.token_ids)
            if chunk.adapter is not None:
                first_row = self.adapter_rows.get(chunk.adapter, slice(row, row)).start
                self.adapter_rows[chunk.adapter] = slice(first_row, ends[index])
        self.logit_rows = [
            row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.num_logits, end)
        ]
