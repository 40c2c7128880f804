"""A generated module must behave as the original does, whatever its caller gets up to."""

import copy
import gc
import inspect
import math
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import stitch_runtime
from helpers import Function, assert_matches, randomised, stitch
from stitch_runtime import FallbackWarning, StitchError

GAIN = 2.0


class Config:
    def __init__(self):
        self.heads = 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 4)
        self.config = Config()
        self.shift = torch.arange(4.0)

    def forward(self, x, scale=1.0, *, extra=None):
        y = self.body(x).amax((2, 3))
        y = y.view(y.shape[0], self.config.heads, 8 // self.config.heads).softmax(-1).flatten(1)
        y = self.head(y) * scale * GAIN + self.shift.to(x.device)
        return y + torch.tensor([1.0, 2, 3, 4], device=x.device)


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    return stitch(tmp_path_factory.mktemp("net"), randomised(Net()), torch.randn(3, 8, 6, 6))


@pytest.fixture
def modules(stitched, device, strict, monkeypatch):
    """The original, a drop-in that has run often enough to be replaying graphs, and an input."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    original, drop_in = stitched.instances(device)
    x = torch.randn(3, 8, 6, 6, device=device)
    for _ in range(3):
        drop_in(x)
    return original, drop_in, x


def test_it_is_a_subclass_with_the_same_face(modules):
    original, drop_in, x = modules
    fresh = type(drop_in)().to(x.device).eval()
    fresh.load_state_dict(original.state_dict())
    assert isinstance(fresh, Net) and type(fresh).__name__ == "Net"
    assert inspect.signature(fresh.forward) == inspect.signature(original.forward)
    assert_matches(fresh(x=x, scale=1.0), original(x))
    assert list(fresh.state_dict()) == list(original.state_dict())


def test_a_result_that_the_caller_kept_stays(modules):
    original, drop_in, x = modules
    kept = [drop_in(x * n) for n in range(1, 5)]
    assert_matches(kept, [original(x * n) for n in range(1, 5)])


def reload(module):
    torch.manual_seed(1)
    module.load_state_dict(randomised(Net()).state_dict())


def optimizer_step(**options):
    def change(module):
        for parameter in module.parameters():
            parameter.grad = torch.ones_like(parameter).cumsum(0)
        torch.optim.SGD(module.parameters(), lr=0.01, **options).step()

    return change


def rebind(module):
    module.body[1].weight = nn.Parameter(module.body[1].weight * 3)


def replace_data(module):
    module.body[0].weight.data = module.body[0].weight.data * 3


def train_inner_layer(module):
    torch.manual_seed(1)
    module.body[1].train()(torch.randn(4, 8, 2, 2).to(module.head.weight.device) * 5)
    module.eval()


CHANGES = {
    "load_state_dict": reload,
    "optimizer": optimizer_step(),
    "fused optimizer": optimizer_step(fused=True),
    "rebound parameter": rebind,
    "rebound data": replace_data,
    "in place": lambda module: module.body[1].running_var.mul_(9),
    "round trip": lambda module: module.bfloat16().float(),
    "inner round trip": lambda module: module.body.bfloat16().float(),
    "inner training": train_inner_layer,
    "plain tensor": lambda module: setattr(module, "shift", torch.ones(4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_folded_weights_and_graphs_never_go_stale(modules, change):
    original, drop_in, x = modules
    before = original(x)
    for module in (original, drop_in):
        CHANGES[change](module)
    assert not torch.allclose(original(x), before, rtol=1e-5, atol=1e-5)
    for _ in range(3):
        assert_matches(drop_in(x), original(x))


def test_a_weight_whose_storage_is_freed_and_made_again(modules):
    original, drop_in, x = modules
    weight = drop_in.head.weight
    storage, size = weight.untyped_storage(), weight.untyped_storage().nbytes()
    storage.resize_(0)
    squatter = torch.full_like(original.head.weight, math.nan)
    storage.resize_(size)
    weight.copy_(original.head.weight)
    assert_matches(drop_in(x), original(x))
    assert squatter.isnan().all()


def test_weights_in_another_memory_format(modules):
    original, drop_in, x = modules
    assert_matches(drop_in.to(memory_format=torch.channels_last)(x), original(x))


def test_a_frozen_module_needs_refresh(modules):
    original, drop_in, x = modules
    stitch_runtime.freeze(nn.Sequential(drop_in))
    drop_in(x)
    for module in (original, drop_in):
        module.body[1].weight.data.mul_(3)
    assert not torch.allclose(drop_in(x), original(x))
    stitch_runtime.refresh(nn.Sequential(drop_in))
    assert_matches(drop_in(x), original(x))


def test_inference_mode_weights_are_watched(modules):
    original, drop_in, x = modules
    with torch.inference_mode():
        frozen = type(drop_in)().to(x.device).eval()
        frozen(x)
        frozen.load_state_dict(original.state_dict())
        assert_matches(frozen(x), original(x))
        for module in (original, frozen):
            module.body[1].bias.add_(1)
        assert_matches(frozen(x), original(x))
    assert_matches(frozen(x), original(x))


INPUTS = {
    "transposed": lambda x: x.transpose(2, 3),
    "sliced": lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
    "expanded": lambda x: x[:1].expand(4, -1, -1, -1),
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "empty": lambda x: x[:0],
    "one sample": lambda x: x[1:2],
    "NaN": lambda x: x.index_fill(0, torch.tensor([1], device=x.device), math.nan),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_awkward_inputs(modules, kind):
    original, drop_in, x = modules
    assert_matches(drop_in(INPUTS[kind](x)), original(INPUTS[kind](x)))


def test_more_shapes_than_the_cache_holds(modules):
    original, drop_in, x = modules
    for batch in (*range(1, 70), 2, 2, 2, 3):
        given = x.repeat(batch, 1, 1, 1)[:batch]
        assert_matches(drop_in(given), original(given))


def hooked(module, x):
    module.head.register_forward_hook(lambda _, __, output: output + 1)
    return module(x)


def setting(change):
    def call(module, x):
        change(module)
        return module(x)

    return call


def with_gradients(module, x):
    with torch.enable_grad():
        return module(x)


def under_autocast(module, x):
    with torch.autocast(x.device.type):
        return module(x)


OUTSIDE = {
    "gradients are wanted": with_gradients,
    "x is torch.float64": lambda module, x: module.double()(x.double()),
    "another shape": lambda module, x: module(x[:, :, 1:]),
    "scale is 2.0": lambda module, x: module(x, 2.0),
    "extra is a tensor": lambda module, x: module(x, extra=x),
    "autocast is on": under_autocast,
    "forward hooks": hooked,
    "the module is in training mode": setting(lambda m: m.train()),
    "config.heads is 4": setting(lambda m: setattr(m.config, "heads", 4)),
    "body.1.eps is 1.0": setting(lambda m: setattr(m.body[1], "eps", 1.0)),
    "body.2 has changed": setting(lambda m: m.body.__setitem__(2, nn.Tanh())),
    "body.3 has changed": setting(lambda m: m.body.append(nn.Tanh())),
    "head.bias is None": setting(lambda m: setattr(m.head, "bias", None)),
}


@pytest.mark.parametrize("cause", OUTSIDE)
def test_a_call_outside_what_was_compiled_raises_when_strict(modules, cause):
    _, drop_in, x = modules
    with pytest.raises(StitchError, match=cause):
        OUTSIDE[cause](drop_in, x)


@pytest.mark.gpu
@pytest.mark.parametrize("cause", OUTSIDE)
def test_a_call_outside_what_was_compiled_runs_the_original(stitched, cause):
    original, drop_in = stitched.instances("cuda")
    x = torch.randn(3, 8, 6, 6, device="cuda")
    with torch.no_grad():
        drop_in(x)
        with pytest.warns(FallbackWarning, match=cause):
            assert_matches(OUTSIDE[cause](drop_in, x), OUTSIDE[cause](original, x))


def test_a_changed_global_is_noticed(modules, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(StitchError, match=r"the global GAIN is 3\.0"):
        modules[1](modules[2])


def test_a_fallback_warns_once_is_counted_and_keeps_gradients(stitched):
    original, drop_in = stitched.instances()
    x = torch.randn(3, 8, 6, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [drop_in(x) for _ in range(3)]
    assert [(warning.category, warning.filename) for warning in caught] == [
        (FallbackWarning, __file__)
    ]
    assert stitch_runtime.fallbacks(drop_in) == {"the inputs are on cpu, not on a GPU": 3}
    assert torch.equal(results[0], original(x)) and results[0].requires_grad


def test_copies_and_pickles_have_weights_of_their_own(modules):
    original, drop_in, x = modules
    for twin in (copy.deepcopy(drop_in), pickle.loads(pickle.dumps(drop_in))):
        assert_matches(twin(x), original(x))
        twin.body[1].weight.mul_(5)
        assert not torch.allclose(twin(x), original(x))
        assert_matches(drop_in(x), original(x))


def test_it_is_freed_without_the_garbage_collector(modules):
    _, drop_in, x = modules
    twin = copy.deepcopy(drop_in)
    twin(x)
    weight = weakref.ref(twin.head.weight)
    gc.disable()
    try:
        del twin
        assert weight() is None
    finally:
        gc.enable()


def test_threads_and_streams_can_call_it_at_once(modules):
    original, drop_in, x = modules

    def work(n):
        stream = torch.cuda.Stream() if x.is_cuda else None
        with torch.no_grad(), torch.cuda.stream(stream):
            results = [drop_in(x * n) for _ in range(10)]
        if stream:
            stream.synchronize()
        return results

    if x.is_cuda:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(1, 5)))
    assert_matches(results, [[original(x * n)] * 10 for n in range(1, 5)])


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 6))
        self.fc = nn.Linear(6, 6)

    def forward(self, x, total):
        self.keys.copy_(torch.cat([self.keys[1:], self.fc(x).sum(0, keepdim=True)]))
        total += x.abs().sum()
        return (x @ self.keys.t()).softmax(-1)


def test_a_cache_keeps_its_writes_and_is_never_advanced_twice(tmp_path, device, strict):
    stitched = stitch(tmp_path, Cached(), torch.randn(2, 6), torch.zeros(()))
    original, drop_in = stitched.instances(device)
    totals = [torch.zeros((), device=device) for _ in range(2)]
    stitch_runtime.tune(drop_in, torch.randn(2, 6, device=device), totals[1])
    for _ in range(6):
        x = torch.randn(2, 6, device=device)
        assert_matches(drop_in(x, totals[1]), original(x, totals[0]))
        assert_matches((drop_in.keys, totals[1]), (original.keys, totals[0]))


def test_untying_weights_is_noticed(tmp_path, strict):
    module = Function(lambda m, x: m.b(m.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    module.b.weight = module.a.weight
    x = torch.randn(2, 4)
    original, drop_in = stitch(tmp_path, module, x).instances()
    assert_matches(drop_in(x), original(x))
    drop_in.a.weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(StitchError, match="no longer one tensor"):
        drop_in(x)


@pytest.mark.gpu
def test_it_joins_the_callers_graph(stitched, strict, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    original, drop_in = stitched.instances("cuda")
    x = torch.randn(3, 8, 6, 6, device="cuda")
    for module in (original, drop_in):
        module.shift = module.shift.cuda()
    drop_in(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = drop_in(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_matches(result, original(x))
        for module in (original, drop_in):
            module.body[1].weight.mul_(1.5)


@pytest.mark.gpu
def test_indices_past_32_bits(tmp_path, strict):
    def function(_, x):
        return (x + 1).transpose(1, 2).contiguous(), x.amax(2)

    stitched = stitch(tmp_path, Function(function), torch.zeros(2, 64, 1024, dtype=torch.uint8))
    x = torch.randint(0, 255, (2**15 + 8, 64, 1024), dtype=torch.uint8, device="cuda")
    original, drop_in = stitched.instances("cuda")
    assert all(map(torch.equal, drop_in(x), original(x)))


def test_a_call_that_is_launched_before_its_checks_still_meets_them(tmp_path, device, monkeypatch):
    monkeypatch.setenv("STITCH_STRICT", "1")
    monkeypatch.delenv("STITCH_POISON", raising=False)
    module = Function(lambda m, x, y: m.linear(x).relu() - y, linear=nn.Linear(4, 4))
    original, drop_in = stitch(tmp_path, module, *torch.randn(2, 3, 4)).instances(device)
    x, y = torch.randn(3, 4, device=device), torch.randn(13, device=device)
    with torch.no_grad():
        for other in (x, x, x, x * 2, x * 3, y[1:].view(3, 4), y[:12].view(4, 3).T, x + 1):
            assert_matches(drop_in(x, other), original(x, other))
        assert vars(drop_in)["_stitch"]._prepared.known
        for each in (original, drop_in):
            each.linear.weight.mul_(2)
        assert_matches(drop_in(x, x + 1), original(x, x + 1))
        drop_in.linear.register_forward_hook(lambda *_: None)
        with pytest.raises(stitch_runtime.StitchError, match="hooks"):
            drop_in(x, x + 1)
