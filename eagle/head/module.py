"""The head: one decoder layer that reads the target's features. Its tensors have the names that other tools expect.

Row t takes the embedding of token t+1 and the state at t, and predicts token t+2. The first state is the target's
feature; each further one is the head's own output. The caller supplies attention, over a cache or a packed batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from eagle.head.config import HeadConfig

Rope = tuple[Tensor, Tensor]  # cos and sin, each [rows, n, head_dim]


class RMSNorm(nn.Module):
    """Computes in fp32, under autocast too."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(self.weight.dtype)


class Attention(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        inputs = config.hidden_size * (2 if config.kind == "eagle3" else 1)
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(inputs, queries, config.attention_bias)
        self.k_proj = nn.Linear(inputs, keys, config.attention_bias)
        self.v_proj = nn.Linear(inputs, keys, config.attention_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, config.attention_bias)


class MLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.act = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), MLP(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if config.kind == "eagle3":
            self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class Head(nn.Module):
    d2t: Tensor  # offsets: draft token i is the target's token i + d2t[i]
    t2d: Tensor  # over the target's vocabulary: is this token in the draft's?

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config, self.third = config, config.kind == "eagle3"
        width, taps = config.hidden_size, len(config.taps)
        self.rotary = LlamaRotaryEmbedding(config.llama())
        if not self.third:
            self.fc = nn.Linear(2 * width, width, config.bias)
            self.layers = nn.ModuleList([Layer(config)])
            return
        self.fc = nn.Linear(taps * width, width, bias=False)
        self.midlayer = Layer(config)
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.int64))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)
        if config.fc_norm:
            self.fc_norm = nn.ModuleList(RMSNorm(width, config.rms_norm_eps) for _ in range(taps))
        if config.norm_before_fc:
            self.input_norm = RMSNorm(taps * width, config.rms_norm_eps)

    @property
    def layer(self) -> Layer:
        return self.midlayer if self.third else self.layers[0]  # type: ignore[return-value]

    def vocabulary(self) -> Tensor:
        """The target's id for each of the head's logits."""
        every = torch.arange(self.config.draft_vocab_size, device=self.fc.weight.device)
        return every + self.d2t if self.third else every

    def set_vocabulary(self, tokens: Tensor) -> None:
        self.d2t.copy_(tokens.sort().values - torch.arange(len(tokens)))
        self.t2d.zero_().index_fill_(0, tokens, True)

    def first_state(self, features: Tensor) -> Tensor:
        return self.fc(self.normed_features(features)) if self.third else features

    def normed_features(self, features: Tensor) -> Tensor:
        """What EAGLE-3's `fc` reads."""
        if self.config.norm_before_fc:
            features = self.input_norm(features)
        if self.config.fc_norm:
            parts = features.split(self.config.hidden_size, dim=-1)
            features = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=-1)
        return features

    def inputs(self, embeddings: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads, and the residual."""
        if not self.third:
            fused = self.fc(torch.cat([embeddings, state], dim=-1))
            return fused, fused
        normed = self.midlayer.hidden_norm(state)
        x = torch.cat([self.midlayer.input_layernorm(embeddings), normed], dim=-1)
        return x, normed if self.config.norm_before_residual else state

    def keys_values(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        """Each [rows, kv heads, n, head_dim]."""
        attention = self.layer.self_attn
        return _rotate(self._heads(attention.k_proj(x)), rope), self._heads(attention.v_proj(x))

    def advance(
        self, x: Tensor, residual: Tensor, rope: Rope, attend: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The next state, and what the LM head reads. `attend` maps [rows, heads, n, d] to [rows, n, heads, d]."""
        layer = self.layer
        attended = attend(_rotate(self._heads(layer.self_attn.q_proj(x)), rope))
        state = residual + layer.self_attn.o_proj(attended.flatten(2))
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        output = self.norm(state) if self.third else state
        return output if self.config.norm_output else state, output

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * rope[0].unsqueeze(1) + torch.cat([-second, first], dim=-1) * rope[1].unsqueeze(1)).to(x.dtype)
