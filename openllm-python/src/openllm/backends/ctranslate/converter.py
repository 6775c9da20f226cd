"""Runs CTranslate2's converter, which needs torch and transformers."""

import json
from pathlib import Path
from typing import Any

from ctranslate2.converters import TransformersConverter
from transformers import PreTrainedConfig

from openllm.backends.ctranslate.facts import Facts
from openllm.machine.memory import check_room_for_weights
from openllm.runners.pytorch.limits import context_length, position_limit
from openllm.runners.pytorch.model import from_pretrained, loading, one_line, read_config
from openllm.weights.tensor_files import stored_bytes
from openllm_core.exceptions import ModelLoadError, OpenLLMException, UnsupportedError

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "decoder_start_token")


class _Converter(TransformersConverter):  # type: ignore[misc]
    forced_bos_token_id: int | None = None

    def load_model(self, model_class: Any, model_name_or_path: str, **options: Any) -> Any:
        """With our checks: nothing is unpickled but tensors, and no weight is left random."""
        with loading(Path(model_name_or_path)):
            model = from_pretrained(model_class, Path(model_name_or_path), options, may_stay_mapped=True)
        # CTranslate2 picks tokens by itself and rounds to int8, so nothing later would notice.
        if broken := next((name for name, weight in model.named_parameters() if not weight.isfinite().all()), None):
            raise ModelLoadError(f"{model_name_or_path} is damaged: {broken} is not finite. Use undamaged weights.")
        self.forced_bos_token_id = model.generation_config.forced_bos_token_id
        return model


def convert(checkpoint: Path, folder: Path, trust_remote_code: bool) -> Facts:
    with loading(checkpoint):
        config = read_config(checkpoint, trust_remote_code)
    # The converter holds the whole model as it is stored, whatever dtype will run.
    check_room_for_weights(stored_bytes(checkpoint), "a smaller model, or --backend pt")
    converter = _Converter(str(checkpoint), trust_remote_code=trust_remote_code)
    try:
        converter.convert(str(folder), force=True)
    except (OpenLLMException, OSError):
        raise
    except Exception as error:  # Its loaders meet an option that they lack with whatever error comes first.
        reason = f"{type(error).__name__}: {one_line(error)}"
        message = f"CTranslate2 cannot convert this {config.model_type} model ({reason}): use --backend pt."
        raise UnsupportedError(message, param="backend") from error
    return _facts(config, _number_tokens(folder), converter.forced_bos_token_id)


def _number_tokens(folder: Path) -> dict[str, int]:
    """Rename each token to its id, and return the ids of the named ones.

    CTranslate2 takes tokens by name, and its converter pads a vocabulary with names that T5's has already.
    """
    for file in folder.glob("*vocabulary.json"):
        tokens = json.loads(file.read_bytes())
        file.write_text(json.dumps([str(token_id) for token_id in range(len(tokens))]), "utf-8")
    settings = json.loads((folder / "config.json").read_bytes())
    named = {name: tokens.index(settings[name]) for name in _NAMED_TOKENS if settings.get(name) in tokens}
    # It would add an unknown token that is not in the vocabulary. It never meets one, so any will do.
    settings |= {name: str(token_id) for name, token_id in ({"unk_token": 0} | named).items()}
    (folder / "config.json").write_text(json.dumps(settings), "utf-8")
    return named


def _facts(config: PreTrainedConfig, named: dict[str, int], forced_bos_token_id: int | None) -> Facts:
    opening = [named["decoder_start_token"], forced_bos_token_id] if config.is_encoder_decoder else []
    return Facts(
        vocab_size=config.get_text_config().vocab_size,
        context_length=context_length(config, None),
        is_context_fixed=position_limit(config) is not None,
        decoder_opening=[token_id for token_id in opening if token_id is not None],
        frame_ids=[named[name] for name in ("bos_token", "eos_token") if name in named],
    )
