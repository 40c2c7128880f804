"""Rewrites of decoder.py."""

import decoder
import torch


class Rewrite(decoder.Model):
    verdict = None

    def remember(self, cache, new):
        cache.copy_(cache.roll(-1, 1))
        cache[:, -1] = new
        return cache

    def account(self, energy, out):
        energy.add_((out * out).sum(1))

    def noise(self, out):
        return torch.randn_like(out)

    def forward(self, tokens, energy):
        q, k, v = self.qkv(self.embed.weight[tokens]).chunk(3, -1)
        keys, values = self.remember(self.keys, k), self.remember(self.values, v)
        weights = torch.einsum("bd,btd->bt", q / 4, keys).softmax(-1)
        out = torch.einsum("bt,btd->bd", weights, values)
        self.account(energy, out)
        return out + self.noise(out) / 10


class LosesItsWrites(Rewrite):
    verdict = "wrong-result"

    def remember(self, cache, new):
        return super().remember(cache.clone(), new)


class RightOnlyAtFirst(Rewrite):
    verdict, calls = "wrong-result", 0

    def noise(self, out):
        self.calls += 1
        return super().noise(out) * (self.calls < 3)


class LeavesItsArgument(Rewrite):
    verdict = "wrong-result"

    def account(self, energy, out):
        return None


class DrawsOtherNumbers(Rewrite):
    verdict = "wrong-result"

    def noise(self, out):
        return torch.randn(2, *out.shape, device=out.device)[1]
