"""Tiny language models whose weights are large enough for every part to matter, and a tokenizer of bytes."""

import json
import zlib

import numpy as np
import tokenizers

from tabane import models

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def scrambled(model):
    """Each weight is decided by its key in a checkpoint."""
    for weight, (keys, *_) in model.stored_weights():
        names = [keys] if isinstance(keys, str) else keys
        rngs = [np.random.default_rng(zlib.crc32(name.encode())) for name in names]
        values = np.stack([rng.normal(0, 0.4, weight.size // len(names)) for rng in rngs]).reshape(weight.shape)
        weight.assign(values + any(part in names[0] for part in ("norm", "ln_")))
    return model


def tiny(name, vocabulary=11, **changes):
    cls = models.LANGUAGE_MODELS[name]
    return scrambled(cls(cls.config_class().preset("tiny", vocabulary, **changes)))


def byte_tokenizer(folder):
    """It has a token for each byte, one for "th" and, at 257, one for the end."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [("t", "h")]))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    pipeline.add_special_tokens(["<end>"])
    folder.mkdir(exist_ok=True)
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": CHAT_TEMPLATE}))
    return models.load_tokenizer(folder)
