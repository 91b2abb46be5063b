"""Language models with random weights, up to their output layer, which is tied to the embedding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from unittest import mock

import torch
from torch import Tensor, nn

from clopt._bench.workloads import Model


def built(model: Model) -> tuple[nn.Module, Callable[[Tensor], Tensor], Tensor]:
    """The module, its features for some tokens, and its output layer's weight."""
    if model.family == "gpt2":
        own = _GPT2(model)
        return own, own, own.tokens.weight
    import transformers

    heads = model.width // 64
    config = transformers.AutoConfig.for_model(
        model.family,
        vocab_size=model.classes,
        hidden_size=model.width,
        intermediate_size=round(model.expansion * model.width),
        num_hidden_layers=model.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // model.heads_per_key, 1),
        use_cache=False,
    )
    patches = _ligers_layers() if model.ligers_layers else nullcontext()
    with patches:
        body = transformers.AutoModel.from_config(config)
    if model.recomputes:
        enable = getattr(body, "activation_checkpointing_enable", None)  # its newer name
        (enable or body.gradient_checkpointing_enable)({"use_reentrant": False})

    def features(tokens: Tensor) -> Tensor:
        with patches:
            hidden: Tensor = body(tokens).last_hidden_state
        return hidden

    return body, features, body.embed_tokens.weight


def _ligers_layers() -> AbstractContextManager[object]:
    """Liger's layers in Qwen2. Its own call for this would change every later workload too."""
    from liger_kernel import transformers as liger

    return mock.patch.multiple(
        "transformers.models.qwen2.modeling_qwen2",
        apply_rotary_pos_emb=liger.liger_rotary_pos_emb,
        Qwen2RMSNorm=liger.LigerRMSNorm,
        Qwen2MLP=liger.LigerSwiGLUMLP,
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class _GPT2(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.tokens = nn.Embedding(model.classes, model.width)
        self.positions = nn.Parameter(torch.zeros(model.length, model.width))
        blocks = (_Block(model.width) for _ in range(model.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(model.width))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        features: Tensor = self.blocks(self.tokens(tokens) + self.positions)
        return features
