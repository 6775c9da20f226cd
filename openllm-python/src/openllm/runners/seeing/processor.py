"""A checkpoint's own processor, given the whole prompt: many write more than the images' tokens into it."""

import functools
import importlib.metadata
import importlib.util
import re
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image

from openllm.runners.pytorch.model import loading, one_line, quietly, read_config
from openllm.runners.seeing.features import size_of
from openllm.runners.seeing.limits import MAX_INPUT_BYTES
from openllm_core.backend import ModelFiles
from openllm_core.exceptions import ContextLengthError, MissingDependencyError, ModelLoadError, ValidationError
from openllm_core.imports import pip_install
from openllm_core.json_files import read_json

_Pictures = Sequence[Callable[[], Image.Image]]

_CUT = f"<|{uuid.uuid4().hex}|>"
"""A token that only this processor's tokenizer knows. It parts a user's text where that spells a control token."""
_BY_TOKEN = ("input_ids", "attention_mask", "cross_attention_mask", "image_attention_mask", "image_patches_indices")
_BATCH_SIZE = 4


class Processed(NamedTuple):
    token_ids: list[int]
    bare_ids: list[int]
    """Those of the text as it was given, with its placeholders."""
    inputs: dict[str, Any]
    """All that the model takes, for all the images together."""


class TransformersProcessor:
    """For one thread at a time."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool) -> None:
        with files.reading(), loading(files.path), quietly():
            self._processor = load_processor(files.path, trust_remote_code=bool(trust_remote_code))
        if not (hasattr(self._processor, "image_processor") and hasattr(self._processor, "tokenizer")):
            raise ModelLoadError(f"{files.path} has no processor for images: save one there with save_pretrained.")
        names = (getattr(self._processor, name, None) for name in ("image_placeholder_token", "image_token"))
        self.placeholder = str(next(filter(None, names), "<image>"))

    def process(self, pieces: Sequence[str], pictures: _Pictures, max_tokens: int | None) -> Processed:
        """No token spans two `pieces`. Images that take over `max_tokens` may be refused early."""
        tokenizer = self._processor.tokenizer
        if len(pictures) > _BATCH_SIZE:
            self._check_size(pictures, max_tokens)
        if len(pieces) > 1:
            tokenizer.add_tokens([transformers.AddedToken(_CUT, normalized=False, special=True)], special_tokens=True)
        text = self._text(_CUT.join(pieces))
        # As in transformers' `apply_chat_template`.
        options = {"add_special_tokens": False} if tokenizer.bos_token and text.startswith(tokenizer.bos_token) else {}
        inputs = self._call(text, pictures, **options)
        bare_ids = tokenizer.encode(text, verbose=False, **options)
        if len(pieces) > 1:
            cut_id = tokenizer.convert_tokens_to_ids(_CUT)
            inputs, bare_ids = _without(cut_id, inputs), [each for each in bare_ids if each != cut_id]
        return Processed(inputs["input_ids"][0].tolist(), bare_ids, inputs)

    def _text(self, text: str) -> str:
        return text.replace(self.placeholder, "") if self._places_images else text

    def _call(self, text: str, pictures: _Pictures, **options: Any) -> dict[str, Any]:
        images = [picture() for picture in pictures]
        if self._places_images and len(images) > 1 and not self._places_several:
            raise ValidationError("This model takes one image at a time.", param="messages")
        try:
            inputs = self._run(text, images, **options)
        except Exception as error:  # Each processor has its own limits, and its own errors for them.
            raise ValidationError(f"The model's processor refuses this: {one_line(error)}", param="messages") from error
        inputs.pop("labels", None)
        return inputs

    def _run(self, text: str, images: list[Image.Image], **options: Any) -> dict[str, Any]:
        """Most take a list of images for each text. Those of models that know only one take no such list."""
        run = functools.partial(self._processor, text=[text], return_tensors="pt", **options)
        try:
            return dict(run(images=[images]))
        except (TypeError, ValueError):
            if len(images) > 1:
                raise
            return dict(run(images=images))

    def _check_size(self, pictures: _Pictures, max_tokens: int | None) -> None:
        """Many small files can make gigabytes of arrays, so they are first measured a few at a time."""
        num_tokens = num_bytes = 0
        for start in range(0, len(pictures) - 1, _BATCH_SIZE):
            batch = pictures[start : start + _BATCH_SIZE]
            inputs = self._call(self._text(self.placeholder * len(batch)), batch)
            num_tokens, num_bytes = num_tokens + inputs["input_ids"].numel(), num_bytes + size_of(inputs)
            if max_tokens is not None and num_tokens > max_tokens:
                raise ContextLengthError(
                    f"The model's maximum context length is {max_tokens} tokens, but the first "
                    f"{start + len(batch)} images take {num_tokens}. Send fewer.",
                    param="messages",
                )
            if num_bytes > MAX_INPUT_BYTES:
                message = f"These images take over {MAX_INPUT_BYTES >> 30} GiB once they are prepared. Send fewer."
                raise ValidationError(message, param="messages")

    @functools.cached_property
    def _places_images(self) -> bool:
        """Whether it puts an image before the text by itself, as those of models without a chat template may."""
        token_ids = None if self._processor.chat_template else self._trial(1)
        image_id = getattr(self._processor, "image_token_id", None)
        return token_ids is not None and (image_id is None or image_id in token_ids)

    @functools.cached_property
    def _places_several(self) -> bool:
        """BLIP-2's takes a second image too, and gives it no tokens."""
        return len(self._trial(2) or ()) > len(self._trial(1) or ())

    def _trial(self, num_images: int) -> list[int] | None:
        """The tokens of a text without placeholders, unless it refuses that."""
        images = [Image.new("RGB", (64, 64))] * num_images
        try:
            with quietly():
                return list(self._run("a", images)["input_ids"][0].tolist())
        except Exception:
            return None


def load_processor(path: Path, *, trust_remote_code: bool) -> Any:
    """Without torchvision transformers takes its Pillow processors, but it has none for videos."""
    try:
        try:
            return transformers.AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)
        except (ImportError, OSError, ValueError):
            if not (own := _processor_class(path)) or "video_processor" not in own.get_attributes():
                raise
            stand_in = transformers.BaseImageProcessor()
            return without_video(own).from_pretrained(path, video_processor=stand_in, trust_remote_code=False)
    except Exception as error:
        # A few processors read their video processor's settings, which the stand-in lacks.
        if importlib.util.find_spec("torchvision") or not re.search("[Tt]orchvision|BaseImageProcessor", str(error)):
            raise
        raise MissingDependencyError(
            f"This model's images need torchvision: run `{_torchvision_command()}`."
        ) from error


def _processor_class(path: Path) -> Any:
    """transformers' own, if it has one."""
    names = (read_json(path / f"{file}_config.json").get("processor_class") for file in ("processor", "preprocessor"))
    if name := next(filter(None, names), None):
        return getattr(transformers, name, None)
    return transformers.PROCESSOR_MAPPING.get(type(read_config(path, trust_remote_code=False)), None)


def without_video(processor_class: Any) -> Any:
    """A subclass that takes anything for its video processor, since it is never given a video."""

    def check(self: Any, name: str, part: object) -> Any:
        return name == "video_processor" or processor_class.check_argument_for_proper_class(self, name, part)

    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": check})


def _torchvision_command() -> str:
    """It must be built for this very torch: beside one for CPUs, PyPI's build fails, and transformers with it."""
    version = importlib.metadata.version("torch")
    build = version.partition("+")[2]
    index = ["--index-url", f"https://download.pytorch.org/whl/{build}"] if build else []
    return pip_install("torchvision", f"torch=={version}", *index)


def _without(token_id: int, inputs: dict[str, Any]) -> dict[str, Any]:
    is_kept = inputs["input_ids"][0] != token_id
    by_token = [
        name for name in inputs if name in _BY_TOKEN or name.endswith(("token_type_ids", "embeds_position_mask"))
    ]
    return inputs | {name: inputs[name][:, is_kept] for name in by_token}
