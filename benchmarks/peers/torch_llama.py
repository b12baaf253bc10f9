"""The baseline on a GPU: a Llama in PyTorch's bfloat16, with no server and no Python between its kernels.

Its products are cuBLAS's, with queries, keys and values in one and gate and up in another. Its attention is PyTorch's
fused one, over a cache without pages. Each shape of step is captured as a CUDA graph.
"""

import torch
from torch.nn import functional

from substrate.models.architectures.llama import Config


class TorchLlama:
    def __init__(self, config, gpu):
        self._gpu, self._config = (
            gpu,
            (config := Config(**{x: config[x] for x in Config.__struct_fields__ if x in config})),
        )
        width, inner = config.hidden_size, config.intermediate_size
        shapes = (sum(config.widths), width), (width, config.widths[0]), (2 * inner, width), (width, inner)
        self._layers = [[self._draw(*shape) for shape in shapes] for _ in range(config.num_hidden_layers)]
        self._embedding, self._head = (self._draw(config.vocab_size, width) for _ in range(2))
        self._gain = self._draw(width)
        gpu.stopwatch()()()  # the steps are made on another stream

    def step_ms(self, streams, rows, context, rounds):
        """The times of steps in which each stream has so many rows, and sees so many positions with its last."""
        config, size = self._config, self._config.head_size
        self._gpu.trim()
        with self._gpu.loading(), torch.no_grad():
            caches = [self._draw(2, streams, config.num_key_value_heads, context, size) for _ in self._layers]
            tokens, turns = torch.randint(256, (streams, rows), device=self._gpu.where), self._draw(2, rows, size)
            self._step(tokens, caches, turns)
            replay = self._gpu.capture([lambda: self._step(tokens, caches, turns)])
        times = []
        for _ in range(rounds + 1):
            mark = self._gpu.stopwatch()
            replay()
            times.append(mark()())
        return times[1:]

    def _step(self, tokens, caches, turns):
        config, (streams, rows), x = self._config, tokens.shape, self._embedding[tokens]
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        for (qkv, out, gate_up, down), cache in zip(self._layers, caches, strict=True):
            projected = (
                functional.linear(self._norm(x), qkv).view(streams, rows, heads + 2 * shared, -1).transpose(1, 2)
            )
            turned = projected[:, : heads + shared]
            turned = torch.addcmul(turned * turns[0], turned.roll(config.head_size // 2, -1), turns[1])
            cache[0, :, :, -rows:], cache[1, :, :, -rows:] = turned[:, heads:], projected[:, heads + shared :]
            mixed = functional.scaled_dot_product_attention(
                turned[:, :heads], *cache, is_causal=rows > 1, enable_gqa=True
            )
            x.flatten(0, 1).addmm_(mixed.transpose(1, 2).reshape(streams * rows, -1), out.T)
            gate, up = functional.linear(self._norm(x), gate_up).chunk(2, -1)
            x.flatten(0, 1).addmm_((functional.silu(gate) * up).flatten(0, 1), down.T)
        return functional.linear(self._norm(x[:, -1]), self._head).argmax(-1)

    def _norm(self, x):
        return functional.rms_norm(x, self._gain.shape, self._gain, self._config.rms_norm_eps)

    def _draw(self, *shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=self._gpu.where).mul_(shape[-1] ** -0.5)
