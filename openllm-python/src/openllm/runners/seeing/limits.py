"""transformers' processors take all the images of a prompt at once, and so does vLLM."""

from openllm_core.exceptions import ValidationError

MAX_PIXELS = 500_000_000
MAX_INPUT_BYTES = 2 * 2**30
"""Of the arrays that a processor makes of them."""
MAX_LOGIT_BYTES = 2 * 2**30
"""Of a prompt that is scored, whose rows all come from one pass."""


def check_pixels(num_pixels: int) -> None:
    if num_pixels > MAX_PIXELS:
        message = f"This model takes images of {MAX_PIXELS} pixels in all. Send fewer or smaller ones."
        raise ValidationError(message, param="messages")
