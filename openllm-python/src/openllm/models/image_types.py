"""The types of transformers' models for images and text that are no ordinary chat models."""

ONLY_WITH_IMAGES = ("blip", "blip-2", "florence2", "idefics", "instructblip", "kosmos-2", "kosmos-2.5", "paligemma")
"""They insist on an image, or do not read a prompt from left to right."""

WRITE_NO_REPLY = (
    *("diffusion_gemma", "pi0", "pi05", "shieldgemma2"),  # They denoise, steer a robot or classify.
    *("pix2struct", "pp_formulanet", "vision-encoder-decoder"),  # They read no tokens.
    *("evolla", "instructblipvideo", "udop"),  # They need a protein, a video, or the boxes of a page's words.
)
