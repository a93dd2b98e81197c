import copy

import torch
from peft import LoraConfig, PeftModel, get_peft_model


def save_adapter(model, path, seed=0, **settings):
    """Gives PEFT's own reading of what was saved, as the oracle."""
    torch.manual_seed(seed)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    get_peft_model(copy.deepcopy(model), LoraConfig(**settings)).save_pretrained(
        path, save_embedding_layers=False
    )
    return PeftModel.from_pretrained(copy.deepcopy(model), path).eval()
