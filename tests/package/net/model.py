from torch import nn

from .layers import Block


class Encoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.depth)))

    def forward(self, tokens):
        return self.blocks(self.embed(tokens)).mean(1)
