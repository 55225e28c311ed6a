"""LoRA adapters, to peft and from it."""

import peft
import pytest
from peers import TINY, input_for, logits_of, shaken, tiny

from tabane import models, nn


@pytest.mark.parametrize("name", TINY)
def test_peft_loads_ours(name, agree, tmp_path):
    theirs, x = tiny(name), input_for(name)
    theirs.save_pretrained(tmp_path)
    ours = models.add_lora(models.from_pretrained(tmp_path), 4, alpha=6)
    if name == "vit":
        ours.reset_classifier(5)
    for parameter in ours.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.2)
    models.save_lora(ours, tmp_path / "adapter")
    expected = logits_of(peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter"), x)
    agree("logits", ours(x), expected)
    agree("merged logits", models.merge_lora(ours)(x), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("llama", {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("vit", {"target_modules": ["q_proj", "o_proj", "fc1", "fc2"], "modules_to_save": ["classifier"]}),
    ],
)
def test_we_load_pefts(name, options, agree, tmp_path):
    base, x = tiny(name), input_for(name)
    base.save_pretrained(tmp_path)
    theirs = shaken(peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options))).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    agree("logits", models.load_lora(models.from_pretrained(tmp_path), tmp_path / "adapter")(x), logits_of(theirs, x))
