"""Where an encoder-decoder's output starts."""

from typing import Any


def opening_of(model: Any) -> tuple[int, ...]:
    """The tokens before an encoder-decoder's output. Penalties and min_length count them in place of the prompt."""
    if model is None or not model.config.is_encoder_decoder:
        return ()
    settings = model.generation_config
    start = settings.decoder_start_token_id
    opening = (settings.bos_token_id if start is None else start, settings.forced_bos_token_id)
    return tuple(token_id for token_id in opening if token_id is not None)
