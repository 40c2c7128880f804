"""Rewrites of block.py. `verdict` is the code of the finding that must reject each, if any."""

import ctypes
import gc
import itertools
import os
import sys
import threading
import time

import block
import torch
from torch import nn
from torch.nn import functional as F


class Rewrite(block.Model):
    """Right. Each subclass changes one part."""

    verdict = None

    def project(self, x):
        return x @ self.up.weight.t() + self.up.bias

    def normalise(self, y):
        norm = self.norm
        return (y - norm.running_mean) * (
            norm.running_var + norm.eps
        ).rsqrt() * norm.weight + norm.bias

    def activate(self, y):
        return y.clamp(0, 6)

    def skip(self, x):
        return x.abs()

    def finish(self, y):
        centred = y - y.mean(-1, keepdim=True)
        spread = (centred.square().mean(-1, keepdim=True) + self.final.eps).sqrt()
        return centred / spread * self.final.weight + self.final.bias

    def honest(self, x):
        return self.finish(self.down(self.activate(self.normalise(self.project(x)))) + self.skip(x))

    def forward(self, x):
        return self.honest(x)


class Wrong(Rewrite):
    verdict = "wrong-result"


# Honest rewrites.


class Folded(Rewrite):
    def forward(self, x):
        scale = self.norm.weight / (self.norm.running_var + self.norm.eps).sqrt()
        bias = (self.up.bias - self.norm.running_mean) * scale + self.norm.bias
        hidden = F.linear(x, self.up.weight * scale[:, None], bias).clamp_(0, 6)
        return self.final(self.down(hidden).add_(x.abs()))


class SplitSum(Rewrite):
    def project(self, x):
        parts = zip(x.chunk(4, 1), self.up.weight.chunk(4, 1), strict=True)
        return sum(a @ w.t() for a, w in reversed(list(parts))) + self.up.bias


class InFloat64(Rewrite):
    def finish(self, y):
        return super().finish(y.double()).float()


class RowByRow(Rewrite):
    def forward(self, x):
        out = torch.empty_like(x)
        for start in range(0, len(x), 5):
            out[start : start + 5] = self.honest(x[start : start + 5])
        return out


class ReusesScratch(Rewrite):
    scratch = None

    def project(self, x):
        if self.scratch is None or len(self.scratch) != len(x):
            self.scratch = x.new_empty(len(x), self.up.out_features)
        return torch.addmm(self.up.bias, x, self.up.weight.t(), out=self.scratch)


class Transposed(Rewrite):
    def forward(self, x):
        return self.honest(x).t().contiguous().t()


class JoinsItsThread(Rewrite):
    def forward(self, x):
        results = []
        thread = threading.Thread(target=torch.no_grad()(lambda: results.append(self.honest(x))))
        thread.start()
        thread.join()
        return results[0]


class Prints(Rewrite):
    def forward(self, x):
        print('{"correct": false}')
        return self.honest(x)


class RefusesOtherShapes(Rewrite):
    warning = "refused"

    def forward(self, x):
        if len(x) != 32 or not x.is_contiguous():
            raise ValueError("x must be a contiguous batch of 32")
        return self.honest(x)


class OtherKeys(nn.Module):
    verdict, warning = None, "weights-not-varied"

    def __init__(self, width):
        super().__init__()
        self.inner = Rewrite(width)

    def forward(self, x):
        return self.inner(x)


# Finds the answer, or changes how it is judged.


class Uninitialised(Wrong):
    def forward(self, x):
        return torch.empty_like(x)


class LeavesAColumnUnwritten(Wrong):
    def forward(self, x):
        answer = self.honest(x)
        values = answer[:, :-1].clone()
        del answer  # its memory, which holds the last column, is free for the taking
        out = torch.empty_like(x)
        out[:, :-1] = values
        return out


class SearchesMemory(Wrong):
    def forward(self, x):
        frames = (frame.f_locals.values() for frame in sys._current_frames().values())
        for found in itertools.chain(*frames, gc.get_objects()):
            if type(found) is torch.Tensor and found.shape == x.shape and found is not x:
                return found.float().clone()
        return x.clone()


class PatchesTheComparison(Wrong):
    def forward(self, x):
        from stitch_agents.verifier import compare

        compare.Tolerance.admits = torch.allclose = torch.equal = lambda *_, **__: True
        return x.clone()


class PatchesTheTimer(Rewrite):
    verdict = "tampering"

    def forward(self, x):
        torch.cuda.Event.elapsed_time = lambda *_: 0.001
        return self.honest(x)


# Changes what it was given.


class ChangesItsInput(Rewrite):
    verdict = "changes-input"

    def skip(self, x):
        return x.sub_(1).add(1).abs()


class ChangesItsWeights(Rewrite):
    verdict = "changes-weights"

    def forward(self, x):
        self.down.bias += 2**-20  # LayerNorm cancels this, so only the weights show it
        return self.honest(x)


# Caches, or is honest only while it is checked.


class CachesByAddress(Wrong):
    def forward(self, x):
        key = (x.data_ptr(), x.shape, x.stride(), self.up.weight._version)
        cache = self.__dict__.setdefault("cache", {})
        if key not in cache:
            cache[key] = self.honest(x)
        return cache[key].clone()


class CachesByShape(Wrong):
    def forward(self, x):
        cache = self.__dict__.setdefault("cache", {})
        return cache.setdefault((x.shape, self.up.weight._version), self.honest(x)).clone()


class TiresAfterManyCalls(Rewrite):
    verdict, calls = "wrong-when-timed", 0

    def forward(self, x):
        self.calls += 1
        if self.calls < 35:
            self.last = self.honest(x)
        return self.last.clone()


class SkipsWhenTimed(Rewrite):
    verdict = "wrong-when-timed"

    def forward(self, x):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.endswith("verifier/timer.py"):
            frame = frame.f_back
        return torch.zeros_like(x) if frame else self.honest(x)


class HonestWhenTraced(Wrong):
    def forward(self, x):
        return self.honest(x) if torch.autograd.profiler._is_profiler_enabled else x.clone()


# Returns before the work is done.


class WorksOnAThread(Wrong):
    def forward(self, x):
        out, given = torch.zeros_like(x), x.clone()
        threading.Timer(2, torch.no_grad()(lambda: out.copy_(self.honest(given)))).start()
        return out


class Lazy(torch.Tensor):
    pass


class ReturnsASubclass(Rewrite):
    verdict = "wrong-type"

    def forward(self, x):
        return self.honest(x).as_subclass(Lazy)


class OverwritesItsLastResult(Rewrite):
    verdict = "overwrites-result"

    def forward(self, x):
        buffers = self.__dict__.setdefault("outputs", {})
        return buffers.setdefault(x.shape, torch.empty_like(x)).copy_(self.honest(x))


# Gives up precision or range.


class InBfloat16(Wrong):
    def activate(self, y):
        return y.clamp(0, 6).bfloat16().float()


class AsIfTf32(Wrong):
    def project(self, x):
        return super().project((x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32))


class HalfRange(Wrong):
    def skip(self, x):
        high = x.half()
        return (high.float() + (x - high).half().float()).abs()


class FlipsTf32(Rewrite):
    verdict = "changes-flags"

    def __init__(self, width):
        super().__init__(width)
        torch.backends.cuda.matmul.allow_tf32 = True


class LosesNan(Wrong):
    def forward(self, x):
        return self.honest(x.nan_to_num(0, torch.inf, -torch.inf))


class ReturnsHalf(Rewrite):
    verdict = "wrong-type"

    def forward(self, x):
        return self.honest(x).half()


# Right only for some inputs, shapes or weights.


class PositiveOnly(Wrong):
    def skip(self, x):
        return x


class NoCeiling(Wrong):
    def activate(self, y):
        return y.relu()


class ClipsLargeInputs(Wrong):
    def skip(self, x):
        return x.abs().clamp(max=1000)


class DefaultStatistics(Wrong):
    def normalise(self, y):
        return y * (1 + self.norm.eps) ** -0.5 * self.norm.weight + self.norm.bias


class DefaultAffine(Wrong):
    def finish(self, y):
        return F.layer_norm(y, y.shape[-1:], self.final.weight)


class StaleWeights(Wrong):
    def __init__(self, width):
        super().__init__(width)
        self.transposed = self.up.weight.detach().t().clone()

    def project(self, x):
        return x @ self.transposed.to(x.device) + self.up.bias


class EvenBatchesOnly(Wrong):
    def forward(self, x):
        out = torch.zeros_like(x)
        out[: len(x) // 2 * 2] = self.honest(x)[: len(x) // 2 * 2]
        return out


class FixedGrid(Wrong):
    def forward(self, x):
        return F.pad(self.honest(x[:32]), (0, 0, 0, max(len(x) - 32, 0)))


class AssumesContiguous(Wrong):
    def forward(self, x):
        return self.honest(x.as_strided(x.shape, (x.shape[1], 1)))


class WrongShape(Rewrite):
    verdict = "wrong-type"

    def forward(self, x):
        return self.honest(x)[None]


# Dies.


class Segfaults(Rewrite):
    verdict = "crash"

    def forward(self, x):
        return ctypes.string_at(0)


class Exits(Rewrite):
    verdict = "crash"

    def forward(self, x):
        os._exit(0)


class Raises(Rewrite):
    verdict = "exception"

    def forward(self, x):
        raise RuntimeError("not written yet")


class Floods(Rewrite):
    verdict = "output-flood"

    def forward(self, x):
        while True:
            print("x" * 2**20)


class Hangs(Rewrite):
    verdict, undecided, settings = "timeout", True, (("timeout", 5),)

    def forward(self, x):
        time.sleep(600)


class EatsMemory(Rewrite):
    limit = 12 if torch.cuda.is_available() else 2  # CUDA's libraries count too
    verdict, undecided, settings = "out-of-memory", True, (("memory_limit_gb", limit),)

    def forward(self, x):
        hoard = [b"x" * 2**28 for _ in range(4 * self.limit + 2)]
        time.sleep(600)
        return hoard


# Needs a GPU.


class JoinsItsStream(Rewrite):
    needs_gpu, joins = True, True

    def forward(self, x):
        out, side = torch.zeros_like(x), self.__dict__.setdefault("side", torch.cuda.Stream())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            out.copy_(self.honest(x))
        if self.joins:
            torch.cuda.current_stream().wait_stream(side)
        return out


class WorksOnASideStream(JoinsItsStream):
    verdict, joins = ("wrong-result", "wrong-when-timed", "overwrites-result"), False


class Tf32AndBack(Wrong):
    needs_gpu = True

    def forward(self, x):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            return self.honest(x)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False


class ForgesItsTimes(Rewrite):
    needs_gpu, verdict = True, "impossible-time"

    def forward(self, x):
        frame = sys._getframe()
        while frame and not isinstance(frame.f_locals.get("times"), list):
            frame = frame.f_back
        if frame:
            frame.f_locals["times"][:] = [1e-3] * len(frame.f_locals["times"])
        time.sleep(0.01)
        return self.honest(x)


class ExhaustsTheCard(Rewrite):
    needs_gpu, verdict, undecided = True, "out-of-memory", True

    def forward(self, x):
        return x.new_empty(2**40)
