"""Phi-3 and Phi-4: a Llama with joint matrices, a window in every layer, and RoPE on part of each head."""

from openllm.models.config_values import COUNT
from openllm.models.family import Family, JointModules

PHI3 = Family(
    fields={"sliding_window": COUNT},
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    slides=lambda config, layer: True,
    joint_modules=JointModules(attention="qkv_proj", mlp="gate_up_proj"),
    rope_synonyms={"su": "longrope", "yarn": "longrope"},
    has_partial_rope=True,
)
