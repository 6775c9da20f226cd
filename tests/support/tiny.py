"""Tiny random checkpoints and adapters, in which every weight matters to the logits."""

import warnings
from pathlib import Path

import torch
import transformers

from tests.support.models import SMOLLM, checkpoint

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    # The same sizes, as some architectures spell them.
    "ffn_dim": 96,
    "word_embed_proj_dim": 64,
    "max_seq_len": 512,
    "d_ff": 96,
    "d_kv": 16,
    "num_decoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "moe_intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
_WITH_IMAGES = ("idefics3", "smolvlm", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
_LEARNT_BUFFERS = ("layer_scalar", "expert_bias", "e_score_correction_bias")


def tiny_config(architecture, **overrides):
    """A small config. `architecture` is a model type, such as "qwen3", or a config class."""
    config_class = transformers.CONFIG_MAPPING[architecture] if isinstance(architecture, str) else architecture
    defaults = config_class()
    stored = defaults.to_dict()
    settings = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    for name, size in _SIZES.items():
        if (own_name := config_class.attribute_map.get(name, name)) in stored:
            settings[own_name] = size
    if defaults.is_encoder_decoder:
        settings["decoder_start_token_id"] = 0
    return config_class(**settings | {config_class.attribute_map.get(k, k): v for k, v in overrides.items()})


def tiny_checkpoint(path, architecture, *, dtype="float32", tokenizer=None, seed=0, auto_class=None, **overrides):
    """Save a random model in `path`, and return the path. Keywords go to the config, unless that is given whole.

    `tokenizer` is the id of a real model, whose tokenizer is saved too and sets the vocabulary.
    """
    if tokenizer is not None:
        real = transformers.AutoTokenizer.from_pretrained(checkpoint(tokenizer))
        real.save_pretrained(path)
        special = {name: getattr(real, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        overrides = {"vocab_size": len(real), **special, **overrides}
    is_config = isinstance(architecture, transformers.PreTrainedConfig)
    config = architecture if is_config else tiny_config(architecture, **overrides)
    torch.manual_seed(seed)
    model = (auto_class or auto_class_for(config)).from_config(config)
    _randomise(model)
    model.to(getattr(torch, dtype)).save_pretrained(path)
    return Path(path)


def chatting_checkpoint(path, template, architecture="llama", **overrides):
    """It has SmolLM's tokens, Qwen's markers, and room for an agent's prompts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    tokenizer.add_tokens([f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")])
    tokenizer.chat_template, tokenizer.model_max_length = template, 65536
    tokenizer.save_pretrained(path)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    return tiny_checkpoint(path, architecture, **overrides | sizes, eos_token_id=tokenizer.eos_token_id)


def auto_class_for(config):
    if config.model_type in _WITH_IMAGES and hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomise(model):
    # A fresh model's norms are 1, its biases 0 and its attention nearly uniform, which would hide most mistakes.
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(_LEARNT_BUFFERS)]
    for name, weight in (*model.named_parameters(), *scalars):
        if "A_log" in name and weight.ndim == 1:  # Some heads forget at once, and others remember for long.
            weight.copy_(torch.linspace(-5, 2, len(weight)))
        elif weight.ndim == 1 or "A_log" in name:
            weight.add_(0.2 * torch.randn_like(weight))
            if "k_norm" in name and model.config.model_type.startswith("gemma4"):
                weight.mul_(0.25)  # It has no other scale for its scores.
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)


def tiny_adapter(path, base, config=None, *, seed=0, dtype="float32", strength=0.1, **lora_options):
    """Save a PEFT adapter for the checkpoint in `base`, and return its path. No weight is left at its neutral value.

    `config` is any PEFT config. Without one it is a LoRA on every linear layer, and keywords go to `LoraConfig`.
    """
    import peft

    base_config = transformers.AutoConfig.from_pretrained(base)
    model = auto_class_for(base_config).from_pretrained(base, dtype=torch.float32)
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | lora_options)
    config.task_type = "SEQ_2_SEQ_LM" if base_config.is_encoder_decoder else "CAUSAL_LM"
    torch.manual_seed(seed)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", module="peft")  # Advice on training.
        adapted = peft.get_peft_model(model, config)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(strength * torch.randn_like(weight))
        adapted.to(getattr(torch, dtype)).save_pretrained(path)
    return Path(path)
