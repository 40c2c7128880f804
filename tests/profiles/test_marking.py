"""What runs inside the profiled process: the tracer, the counts, and the steps of a pair."""

import pytest
import torch
from torch import nn

from helpers import SMALL_MODEL, line_with, stitch, write
from stitch_agents.planner import summary
from stitch_agents.profiling.steps import Steps
from stitch_profiles import counting, marks
from stitch_profiles.marks import Site
from stitch_profiles.records import Hotspot, Place, Profile, Run
from stitch_profiles.tracer import Tracer
from stitch_runtime.importing import import_file

AWKWARD = """
import torch
from torch import nn


def pieces(x):
    yield x.sin()
    yield x.cos()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({'say "hi" 100%': nn.Linear(8, 8)})
        self.apply_part = lambda x: self.parts['say "hi" 100%'](x)

    def forward(self, x):
        try:
            self.apply_part(x[:, :3])
        except RuntimeError:
            x = x.exp()
        for piece in pieces(x):
            x = self.apply_part(piece).relu()
        return x.tanh()
"""


def counted(module, folder, *inputs):
    stack = marks.Stack()
    tracer = Tracer(stack, [str(folder)])
    tracer.name_modules(module)

    def call():
        with torch.no_grad(), tracer.tracing():
            module(*inputs)

    work = counting.count(stack, call)
    assert stack.site == Site()
    return work


def test_operators_land_on_the_innermost_line_through_errors_generators_and_lambdas(tmp_path):
    path = write(tmp_path / "a b" / "awkward.py", AWKWARD)
    work = counted(import_file(path).Model(), tmp_path, torch.rand(4, 8))
    sites = {each.operators[0].partition("(")[0]: site for site, each in work.items()}
    lines = {name: f".{name}()" for name in ("sin", "cos", "exp", "relu", "tanh")}
    assert sites == {
        "addmm": Site("a b/awkward.py", line_with(path, "lambda"), 'parts.say "hi" 100%'),
        **{name: Site("a b/awkward.py", line_with(path, text)) for name, text in lines.items()},
    }


def test_installed_packages_are_not_the_workspace(tmp_path):
    path = write(tmp_path / ".venv/lib/site-packages/installed_model.py", SMALL_MODEL)
    module = import_file(path).Model()
    assert {site.file for site in counted(module, tmp_path, torch.rand(4, 16))} == {""}
    assert {site.file for site in counted(module, path.parent, torch.rand(4, 16))} == {path.name}


def test_a_compiled_module_is_followed_and_the_tracer_is_not_compiled(tmp_path):
    path = write(tmp_path / "compiled.py", SMALL_MODEL.replace("* 2", "* y.sum().item()"))
    graphs, seen = [], []
    module = torch.compile(import_file(path).Model(), backend=lambda g, _: graphs.append(g) or g)

    class Noting(marks.Stack):
        def push(self, mark):
            super().push(mark)
            seen.append(self.site)

    with Tracer(Noting(), [str(tmp_path)]).tracing():
        module(torch.rand(4, 16))
    assert graphs and path.name in {site.file for site in seen}


def attend(x):
    return nn.functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("call", "shape", "flops", "moved", "least"),
    [
        (lambda x: x @ x, (8, 8), 2 * 8**3, 3 * 64, 2 * 64),
        (lambda x: (x * 2 + x).tanh(), (10,), 30, 70, 20),
        (lambda x: x.t().reshape(2, 2, 4)[0], (4, 4), None, None, None),
        (lambda x: x[:1].expand(100, 4) + 1, (4, 4), 400, 404, 404),
        (attend, (1, 2, 16, 8), 4 * 2 * 16 * 16 * 8, 4 * 256 + 32, 2 * 256 + 32),
    ],
)
def test_counts(call, shape, flops, moved, least):
    x = torch.rand(shape)
    work = counting.count(marks.Stack(), lambda: call(x)).get(Site())
    found = (work.flops, work.bytes / 4, work.least_bytes / 4) if work else (None,) * 3
    assert found == (flops, moved, least)


@pytest.mark.parametrize(
    ("layer", "count", "flops"),
    [
        (nn.LSTM(16, 8), 1, 2 * 6 * 4 * 8 * (16 + 8)),
        (nn.MultiheadAttention(16, 2, batch_first=True), 3, 2 * 6 * (4 * 16 * 16 + 2 * 3 * 16)),
    ],
)
def test_fused_layers_count_as_products(layer, count, flops):
    inputs = [torch.rand(2, 3, 16)] * count
    with torch.no_grad():
        assert counting.count(marks.Stack(), lambda: layer.eval()(*inputs))[Site()].flops == flops


HELPER = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 8)

    def helper(self, x):
        return self.second(x)

    def forward(self, x):
        y = self.first(x)
        z = y.softmax(-1)
        return self.helper(z)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("pair") / "helped.py", HELPER)
    return path, stitch(path.parent, import_file(path).Model(), torch.rand(4, 16))


def test_steps_are_marked_with_the_originals_lines_and_products(pair, strict):
    (path, stitched), x = pair, torch.rand(4, 16)
    original, drop_in = stitched.instances()
    seen = []

    class Noting(marks.Stack):
        def pop(self):
            seen.append(self.site)
            super().pop()

    sink = Noting()
    steps = Steps(
        drop_in, (x,), {}, Tracer(sink, [str(path.parent)]), counted(original, path.parent, x)
    )
    steps.run_marked(sink)
    second = Site(path.name, line_with(path, "self.second(x)"), "second", "second")
    assert sink.site == Site() and second in seen
    assert [site.step for site in seen if site.step] == ["first", "softmax", "second"]
    assert steps.work()[second].flops == 2 * 4 * 32 * 8


def test_the_planner_orders_steps_by_the_originals_time(pair):
    path, stitched = pair
    costs = [("self.first(x)", "first", 1), ("softmax", "", 3), ("self.second(x)", "second", 6)]
    hotspots = tuple(
        Hotspot("kernel", ms, ms / 10, 1, Place(str(path), line_with(path, text)), module)
        for text, module, ms in costs
    )
    profile = Profile("cupti", None, (Run("original", 1, 10, 10, 0, 1, hotspots),))
    ordered = [(step.id, share) for step, share in summary.order(stitched.plan, profile)]
    assert ordered == [("second", 0.6), ("softmax", 0.3), ("first", 0.1)]
    assert summary.summary(stitched.plan, profile)[1].endswith("second 60%, softmax 30%, first 10%")
