"""Published checkpoints, fetched from the Hugging Face Hub."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from peers import from_timm, from_transformers, images, logits_of

import tabane as tb
from tabane import models

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The ferry leaves at 10:45, naïvely  on time.\n\tIt costs ¥1200 — 束ね 🚢 <|endoftext|> don't miss it "
CHAT = [
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": "Which sea does it flow into?"},
]


@pytest.mark.parametrize(
    "name", [GPT2, SMOL, "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "google/vit-base-patch16-224"]
)
@torch.no_grad()
@tb.no_grad()
def test_logits(name, agree, tmp_path):
    load = from_timm if name.startswith("timm/") else from_transformers
    x = np.array([models.load_tokenizer(name).encode(TEXT)]) if name in (GPT2, SMOL) else images(1, 224)
    model, expected = models.from_pretrained(name), logits_of(load(name), x)
    agree("logits", model(x), expected)
    tensors = tb.load(hf_hub_download(name, "model.safetensors"))
    assert all(key.endswith(".attn.bias") for key in tensors.keys() - model.state_dict().keys())
    model.load_state_dict(tensors)
    model.save_pretrained(tmp_path, max_shard_bytes=200 * 10**6)
    agree("the peer's logits from our files", logits_of(load(tmp_path), x), expected)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_tokenizer(name):
    ours, theirs = models.load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.decode(ours.encode(TEXT)) == TEXT
    assert ours.end_ids == (theirs.eos_token_id,)


@pytest.mark.parametrize("messages", [CHAT, [{"role": "system", "content": "Be brief."}, *CHAT]])
def test_chat_template(messages, tmp_path):
    ours, theirs = models.load_tokenizer(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    ours.save(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    for peer in (theirs, transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")):
        expected = peer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ours.chat(messages) == models.load_tokenizer(tmp_path / "theirs").chat(messages) == expected


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_greedy_generation(name):
    tokenizer = models.load_tokenizer(name)
    prompt = tokenizer.chat(CHAT) if name == SMOL else tokenizer.encode("The ferry leaves at")
    expected = from_transformers(name).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    new = expected[0, len(prompt) :].tolist()
    assert models.generate(models.from_pretrained(name), prompt, len(new), temperature=0) == new
