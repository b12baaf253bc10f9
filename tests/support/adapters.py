"""Seeded LoRA adapters in PEFT's format. tests/models/test_lora.py has those that peft itself saves."""

import json
import os

import numpy as np
from safetensors.numpy import save_file

from substrate.registry.blueprints.sources import Source
from substrate.registry.blueprints.targets import target_for


def make_adapter(folder, base, seed=0, rank=4, strength=0.5, edit=None, **config):
    """It changes every linear layer but the head, by about `strength` times its input."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    random, tensors = np.random.default_rng(seed), {}
    for weight in (site.weight.whole for sites in Source(str(base)).read().sites.values() for site in sites):
        if not weight.name.endswith(("embed_tokens.weight", "lm_head.weight")):
            module, (outputs, inputs) = f"base_model.model.{weight.name.removesuffix('.weight')}", weight.shape
            tensors[f"{module}.lora_A.weight"] = random.standard_normal((rank, inputs), "f") / inputs**0.5
            tensors[f"{module}.lora_B.weight"] = random.standard_normal((outputs, rank), "f") * (strength / rank**0.5)
    if edit:
        edit(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def load_adapter(folder, base, weights="int8", capability=0):
    sites = Source(str(base), weights).read().sites
    files = (
        Source(str(folder), base_sites=sites, capability=capability, base=(os.fsencode(base),) * 2).read().build().files
    )
    (adapter := target_for(capability).adapter(files).make()).load()
    return adapter
