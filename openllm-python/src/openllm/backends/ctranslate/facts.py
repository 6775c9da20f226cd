"""What is noted beside a converted model."""

import attrs


@attrs.frozen(kw_only=True)
class Facts:
    """What we need of the checkpoint, noted at conversion so that later starts do not import transformers."""

    vocab_size: int
    context_length: int
    is_context_fixed: bool
    """False for relative positions and ALiBi, with which any length runs."""
    decoder_opening: list[int]
    """The tokens before an encoder-decoder's output. Empty for a decoder."""
    frame_ids: list[int]
    """BOS and EOS. CTranslate2 does not run an encoder on an input that has nothing else."""
