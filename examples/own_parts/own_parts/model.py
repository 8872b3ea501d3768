"""A language model with no attention: each block mixes neighbouring tokens with a short convolution."""

import torch.nn.functional as F
from torch import Tensor, nn

from codsworth import LanguageModel


class Block(nn.Module):
    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, width, reach, groups=width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Padded on the left alone, so that no token sees a later one. Codsworth would refuse a model that did.
        padded = F.pad(self.norm(x).mT, (self.mix.kernel_size[0] - 1, 0))
        return x + self.down(F.glu(self.up(self.mix(padded).mT)))


class GatedConvNet(LanguageModel):
    def __init__(self, vocab_size: int, width: int = 64, layers: int = 3, reach: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, reach) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocab_size, bias=False)

    def hidden(self, input_ids: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            raise ValueError("A convolution cannot obey a mask. Remove data.mask_documents.")
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def flops_per_token(self, context: int) -> int:
        return super().flops_per_token(context=0)  # Only attention costs more in a longer context.
