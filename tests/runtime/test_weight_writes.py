"""Prepared weights never go stale, however the module's own are written."""

import copy

import pytest
import torch
import torch.distributed
from torch import nn

from helpers import Function, assert_matches, randomised, stitch
from stitch_runtime.engine import Engine
from stitch_runtime.glance import Glance
from stitch_runtime.weights import Watch
from stitch_runtime.weights.flags import follow_multi_tensor_kernels


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    parts = {"fc": nn.Linear(64, 64), "norm": nn.BatchNorm1d(64)}
    module = randomised(Function(lambda m, x: m.norm(m.fc(x)), **parts))
    return stitch(tmp_path_factory.mktemp("weights"), module, torch.randn(96, 64))


@pytest.fixture
def module(stitched, device, strict, monkeypatch):
    monkeypatch.delenv("STITCH_POISON")  # so that calls are launched before they are checked
    return stitched.instances(device)[1]


def result(module):
    """Of a few calls that all agree with eager. That runs on a copy, so as to touch no weight."""
    x = torch.linspace(-2, 2, 96 * 64).sin().view(96, 64).to(module.fc.weight.device)
    given = [module(x) for _ in range(3)]
    assert_matches(given, [Function.forward(copy.deepcopy(module), x)] * 3, 1e-4)
    return given[0]


def assert_noticed(module, write):
    for _ in range(2):
        before = result(module)
        write()
        assert not torch.allclose(result(module), before)


def average(module):
    parameters = list(module.parameters())
    torch._foreach_lerp_(parameters, [torch.ones_like(each) for each in parameters], 0.5)


def from_vector(module):
    vector = nn.utils.parameters_to_vector(module.parameters())
    nn.utils.vector_to_parameters(vector + 0.1, module.parameters())


WRITES = {
    "data": lambda module: module.fc.weight.data.mul_(2),
    "one row": lambda module: module.fc.weight.data[17].add_(1),
    "one element": lambda module: module.norm.running_var.data[5].mul_(9),
    "foreach": average,
    "foreach through data": lambda module: torch._foreach_mul_([module.fc.weight.data], 2),
    "swapped": lambda module: torch.utils.swap_tensors(
        module.fc.weight, nn.Parameter(-module.fc.weight)
    ),
    "transposed": lambda module: setattr(module.fc.weight, "data", module.fc.weight.data.T),
    "a vector": from_vector,
}


@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_noticed(module, mode, kind):
    with mode():
        module = copy.deepcopy(module)
        assert_noticed(module, lambda: WRITES[kind](module))


def test_a_write_through_an_alias_from_before_the_first_call(module):
    alias = module.fc.weight.data[3]
    assert_noticed(module, lambda: alias.add_(1))


@pytest.mark.parametrize("share", [torch.Tensor.numpy, lambda t: t.share_memory_().numpy()])
def test_a_write_to_memory_that_pytorch_shares(stitched, strict, share):
    module = stitched.instances()[1]
    array = share(module.fc.weight.data)
    assert_noticed(module, lambda: array[9, 9:10].fill(array[9, 9] + 1))


@pytest.mark.parametrize("export", [lambda x: x, lambda x: torch.utils.dlpack.to_dlpack(x)])
def test_a_write_through_dlpack(module, export):
    alias = torch.from_dlpack(export(module.fc.weight.data))
    assert_noticed(module, lambda: alias.mul_(2))


def test_a_broadcast(module, tmp_path, monkeypatch):
    """With one rank it changes no value, so what is seen is that the weights are prepared again."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        result(module)
        prepared = count_preparations(monkeypatch)
        torch.distributed.broadcast(module.fc.weight.data, 0)
        result(module)
        assert len(prepared) == 1
    finally:
        torch.distributed.destroy_process_group()


def count_preparations(monkeypatch):
    calls, prepare = [], Engine.prepare
    monkeypatch.setattr(Engine, "prepare", lambda *args: calls.append(1) or prepare(*args))
    return calls


def test_two_modules_with_the_same_weights_both_notice_and_then_rest(module, monkeypatch):
    twin = copy.copy(module)
    for _ in range(2):
        module.fc.weight.data.mul_(2)
        assert_matches(result(module), result(twin))
    prepared = count_preparations(monkeypatch)
    assert_matches(result(module), result(twin))
    assert not prepared


def test_a_watched_weight_can_still_be_resized(module):
    result(module)
    assert module.fc.weight.data.resize_(128, 64).fill_(1).all()
    storage = module.norm.running_var.untyped_storage()
    storage.resize_(0), storage.resize_(256)
    module.norm.running_var.fill_(2)
    result(module)


def test_the_quick_look_at_tensors_works_in_this_release():
    assert Glance([torch.ones(2)]).is_same()


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_following_multi_tensor_kernels_changes_no_result(device, kind):
    follow_multi_tensor_kernels()
    ours, plain = (nn.Parameter(torch.arange(4.0, device=device)) for _ in range(2))
    watch = Watch([ours])
    for parameter, options in ((ours, {kind: True}), (plain, {"foreach": False})):
        parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW([parameter], lr=0.1, **options).step()
    assert_matches(ours.data, plain.data)
    assert not watch.is_current()


def graph_of(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        output = work()
    return graph, output


def optimizer_graph(module):
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.1, capturable=True)
    return graph_of(optimizer.step)[0], optimizer


@pytest.mark.gpu
@pytest.mark.parametrize("few_steps", [0, 12])
def test_an_optimizer_step_that_a_graph_replays(stitched, strict, monkeypatch, few_steps):
    monkeypatch.setattr("stitch_runtime.engine.FEW_STEPS", few_steps)
    monkeypatch.delenv("STITCH_POISON", raising=False)
    module = stitched.instances("cuda")[1]
    graph, _alive = optimizer_graph(module)
    for stream in (None, torch.cuda.Stream(), None):
        with torch.cuda.stream(stream):
            assert_noticed(module, graph.replay)


@pytest.mark.gpu
def test_an_unrelated_graph_causes_no_preparation(stitched, strict, monkeypatch):
    module, other = stitched.instances("cuda")[1], torch.zeros(4, device="cuda")
    graph, _ = graph_of(lambda: other.add_(1))
    result(module)
    prepared = count_preparations(monkeypatch)
    graph.replay()
    result(module)
    assert not prepared


@pytest.mark.gpu
@pytest.mark.parametrize("writer", ["the same graph", "another graph"])
def test_a_graph_that_holds_the_program_sees_replayed_writes(stitched, strict, writer):
    module, x = stitched.instances("cuda")[1], torch.randn(96, 64, device="cuda")
    step, _alive = optimizer_graph(module)

    def work():
        output = module(x)
        if writer == "the same graph" and torch.cuda.is_current_stream_capturing():
            average(module)
        return output

    graph, output = graph_of(work)
    for _ in range(3):
        wanted = Function.forward(copy.deepcopy(module), x)
        graph.replay()
        assert_matches(output, wanted, 1e-4)
        if writer == "another graph":
            step.replay()
