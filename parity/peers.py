"""Building, loading and calling the peers' models."""

import numpy as np
import timm
import torch
import transformers

_SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 0}
TINY = {
    "gpt2": transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**_LLAMA),
    "mistral": transformers.MistralConfig(**_LLAMA, sliding_window=5),
    "mixtral": transformers.MixtralConfig(**_LLAMA, num_local_experts=4),
    "mamba": transformers.MambaConfig(**_SIZES, state_size=8),
    "jamba": transformers.JambaConfig(**_LLAMA, **_JAMBA, num_experts=4, mamba_d_state=8, use_mamba_kernels=False),
    "vit": transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48, image_size=32, num_labels=5
    ),
}


def _auto_class(config):
    is_vit = config.model_type == "vit"
    return transformers.AutoModelForImageClassification if is_vit else transformers.AutoModelForCausalLM


def shaken(model, std=0.1):
    """Weights that start at 0 or 1 would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += std * torch.randn_like(parameter) * parameter.requires_grad
    return model


def tiny(name):
    return shaken(_auto_class(TINY[name]).from_config(TINY[name])).eval()


def from_transformers(name):
    auto = _auto_class(transformers.AutoConfig.from_pretrained(name))
    model, report = auto.from_pretrained(name, dtype=torch.float32, use_safetensors=True, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def from_timm(name):
    return timm.create_model(f"hf-hub:{name}" if isinstance(name, str) else f"local-dir:{name}", pretrained=True).eval()


def logits_of(model, x):
    output = model(torch.from_numpy(x))
    return getattr(output, "logits", output)


def images(count, size):
    return np.random.default_rng(0).normal(size=(count, 3, size, size)).astype(np.float32)


def input_for(name):
    return images(2, 32) if name == "vit" else np.random.default_rng(0).integers(3, 50, (2, 12))
