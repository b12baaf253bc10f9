"""The baseline on a GPU: transformers' Llama in bfloat16, with PyTorch's fused attention, called with no server."""

import time

import torch
import transformers


class TorchLlama:
    def __init__(self, config, gpu):
        self._gpu = gpu
        with torch.device(gpu.where):
            settings = transformers.AutoConfig.for_model(**config)
            self._model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def answer(self, prompt_tokens, max_tokens):
        """The seconds until each token is on the host."""
        tokens, cache, times = torch.randint(256, (1, prompt_tokens), device=self._gpu.where), None, []
        self._gpu.mark()()
        started = time.perf_counter()
        for _ in range(max_tokens):
            result = self._model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = result.logits.argmax(-1), result.past_key_values
            tokens.item()
            times.append(time.perf_counter() - started)
        return times
