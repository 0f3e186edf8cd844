"""A decoder-only transformer."""

import torch
import torch.nn.functional as F
from torch import nn

from prectrain.base.errors import PrectrainError, whole_number


class GPT(nn.Module):
    """Maps tokens (N, T) to next-token logits (N, T, vocabulary), for T up to `context`."""

    def __init__(
        self, width: int = 128, depth: int = 2, heads: int = 4, context: int = 64, vocabulary: int = 256
    ) -> None:
        super().__init__()
        width, heads = whole_number("model.width", width), whole_number("model.heads", heads)
        vocabulary = whole_number("model.vocabulary", vocabulary)
        if width % heads:
            raise PrectrainError(f"model.width ({width}) must be a multiple of model.heads ({heads}).")
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(whole_number("model.context", context), width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(whole_number("model.depth", depth))))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length, context = tokens.shape[1], self.positions.num_embeddings
        if length > context:
            raise PrectrainError(f"GPT got {length} tokens, but its context is {context}. Raise model.context.")
        stream = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        return self.head(self.norm(self.blocks(stream)))


class Block(nn.Module):
    """Causal self-attention, then an MLP. Each reads a normalised copy of the stream and adds to it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.projection(attended.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross entropy per token, in nats, of logits (N, T, vocabulary) against targets (N, T)."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
