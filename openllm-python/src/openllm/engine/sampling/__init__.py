"""From logits to tokens: penalties, sampling and beam search."""
