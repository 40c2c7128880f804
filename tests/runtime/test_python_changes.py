"""A program runs only while `forward` computes what was stitched, whatever changes around it."""

import copy
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import stitch_runtime
from helpers import Function, assert_matches, edit, stitch, write
from stitch_runtime import StitchError
from stitch_runtime import generated as generated_module
from stitch_runtime.importing import forget, import_file
from stitch_runtime.record import read_record

FILES = {
    "kitchen_settings.py": 'TEMPERATURE = 1.5\nTOKEN = "made-up-token"\n',
    "kitchen_helpers.py": """
        import torch

        def squash(x, by=2):
            return (x / by).tanh()

        def scaler(gain):
            return lambda x: x * gain

        class Base(torch.nn.Module):
            def norm(self, x):
                return x / 3
        """,
    "kitchen.py": """
        import dataclasses, functools, os, types
        import numpy as np
        import torch
        import kitchen_settings
        from kitchen_helpers import Base, scaler, squash

        OFFSET = torch.tensor([0.1, 0.2, 0.3, 0.4])
        SHIFT = 0.25
        RUN = {"gain": 1.0, "step": 0}
        output = None

        @dataclasses.dataclass(slots=True)
        class Slotted:
            gain: float = 1.3

        class Model(Base):
            alpha = 1.5

            def __init__(self):
                super().__init__()
                self.fc, self.output = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
                self.std, self.slotted = np.full(4, 2, np.float32), Slotted()
                self.args = types.SimpleNamespace(gain=1.2, data="/srv/private", limit=64)
                self.gains, self.table = [1.1, 1.2], {"first": 1.0, "second": 2.0}
                self.closure, self.stage0 = scaler(1.4), types.SimpleNamespace(gain=0.9)
                self.partial = functools.partial(torch.clamp, min=-5)
                self.copies, self.doubles_one = True, False

            def forward(self, x, mode="made-up-argument"):
                y = self.output(self.fc(x))
                kept = y.clone() if self.copies else y
                y += SHIFT
                y = self.norm(squash(y * kept)) / torch.tensor(self.std, device=x.device)
                y = self.closure(y + OFFSET.to(x.device)) * self.alpha * self.slotted.gain
                y = y * self.args.gain * self.gains[-1] * next(iter(self.table.values()))
                y = self.partial(y) * RUN["gain"] * getattr(self, f"stage{0}").gain
                if len(x) > self.args.limit or (len(x) == 1 and self.doubles_one):
                    y = y * 2
                return y / kitchen_settings.TEMPERATURE + float(os.environ.get("KITCHEN_BIAS", 0))
        """,
}


def unload(folder):
    for path in folder.glob("*.py"):
        forget(path)


@pytest.fixture(scope="module")
def stitched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kitchen")
    for name, text in FILES.items():
        write(folder / name, text)
    return stitch(folder, import_file(folder / "kitchen.py").Model(), torch.randn(3, 4))


def fresh(stitched, device="cpu"):
    """An instance as a new process would have it, and the Python modules that it comes from."""
    unload(stitched.wrapper.parent)
    module = import_file(stitched.wrapper).Model().eval().to(device)
    names = {"own": "kitchen", "helpers": "kitchen_helpers", "settings": "kitchen_settings"}
    return module, types.SimpleNamespace(**{k: sys.modules[name] for k, name in names.items()})


@pytest.fixture
def kitchen(stitched, strict, device, monkeypatch):
    """One that has been called, its files, and a function that compares a call with eager's."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("KITCHEN_BIAS", "0")
    module, files = fresh(stitched, device)

    def compare(rows=3, transposed=False):
        x = torch.randn(4, rows, device=device).T
        x = x if transposed else x.contiguous()
        assert_matches(module(x), files.own.Model.forward(module, x), 1e-4)

    compare()
    return module, files, compare


def overriding(module, _):
    module.__class__ = type("Child", (type(module),), {"norm": lambda _, x: x})


def other_base(_, files):
    files.own.Model.__bases__ = (type("Other", (nn.Module,), {"norm": lambda _, x: x}),)


def namesake(module, _):
    module.fc.__class__ = type("Linear", (nn.Linear,), {"forward": lambda _, x: x + 1})


def set_cell(module, _):
    module.closure.__closure__[0].cell_contents += 1


def set_bias(_, files):
    files.own.os.environ["KITCHEN_BIAS"] = "1"


def reorder(module, _):
    module.table["first"] = module.table.pop("first")


CHANGES = {
    "a global": lambda m, f: setattr(f.own, "SHIFT", 1),
    "a global tensor": lambda m, f: f.own.OFFSET.data[0].add_(1),
    "a settings module": lambda m, f: setattr(f.settings, "TEMPERATURE", 0.1),
    "the environment": set_bias,
    "a class attribute": lambda m, f: setattr(f.own.Model, "alpha", 4.0),
    "one that the instance hides": lambda m, f: setattr(m, "alpha", 4.0),
    "a base class's method": lambda m, f: setattr(f.helpers.Base, "norm", lambda _, x: x),
    "a method on the instance": lambda m, f: setattr(m, "norm", torch.relu),
    "a subclass": overriding,
    "another base class": other_base,
    "a class of the same name": namesake,
    "a helper": lambda m, f: setattr(f.own, "squash", torch.tanh),
    "its code": lambda m, f: setattr(f.helpers.squash, "__code__", (lambda x, by: x).__code__),
    "its default": lambda m, f: setattr(f.helpers.squash, "__defaults__", (3,)),
    "a closure": set_cell,
    "a partial": lambda m, f: m.partial.keywords.update(min=0),
    "an array": lambda m, f: np.copyto(m.std, 3),
    "a slot": lambda m, f: setattr(m.slotted, "gain", 2),
    "a field": lambda m, f: setattr(m.args, "gain", 2),
    "one behind getattr": lambda m, f: setattr(m.stage0, "gain", 2),
    "a key": lambda m, f: f.own.RUN.update(gain=2),
    "a list": lambda m, f: m.gains.append(3),
    "a dict's order": reorder,
    "a copy before a write": lambda m, f: setattr(m, "copies", False),
    "a threshold on the size": lambda m, f: setattr(m.args, "limit", 4),
    "an inner mode": lambda m, f: m.output.train(),
}
HARMLESS = {
    "a field that is not read": lambda m, f: setattr(m.args, "data", "elsewhere"),
    "a global named like an attribute": lambda m, f: setattr(f.own, "output", object()),
    "a key that is not read": lambda m, f: f.own.RUN.update(step=object()),
    "a counter": lambda m, f: setattr(m, "steps", getattr(m, "steps", 0) + 1),
    "an equal value": lambda m, f: setattr(m.args, "gain", float(str(m.args.gain))),
    "a new parameter": lambda m, f: setattr(m.output, "weight", nn.Parameter(-m.output.weight)),
    "a mode, there and back": lambda m, f: m.train().eval(),
    "another variable": lambda m, f: f.own.os.environ.update(STITCH_POISON="1"),
}
SAME_ARITHMETIC = {
    "a helper": lambda m, f: setattr(f.own, "squash", lambda x: torch.tanh(x.div(2))),
    "a layer": lambda m, f: setattr(m, "fc", copy.deepcopy(m.fc)),
    "momentum": lambda m, f: setattr(m.output, "momentum", 0.5),
}
WRITES = {
    "a row": lambda m, f: m.fc.weight.data[1].neg_(),
    "a statistic": lambda m, f: m.output.running_mean.data.add_(0.5),
    "through numpy": lambda m, f: m.output.weight.detach().cpu().numpy().fill(1.5),
    "new memory": lambda m, f: setattr(m.fc.bias, "data", m.fc.bias.data + 1),
    "shared memory": lambda m, f: setattr(m.output.bias, "data", m.fc.bias.data),
    "an alias": lambda m, f: setattr(m.output, "running_mean", m.output.weight.detach()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_arithmetic_after_the_first_call_is_refused(kitchen, change):
    module, files, compare = kitchen
    CHANGES[change](module, files)
    with pytest.raises(StitchError, match="does not compute what was stitched"):
        compare()


@pytest.mark.parametrize("change", SAME_ARITHMETIC)
def test_other_python_for_the_same_arithmetic_goes_on(kitchen, change):
    module, files, compare = kitchen
    SAME_ARITHMETIC[change](module, files)
    compare()


def test_what_forward_does_not_read_causes_no_new_trace(kitchen, monkeypatch):
    module, files, compare = kitchen
    monkeypatch.delattr(generated_module, "trace")
    for change in HARMLESS.values():
        change(module, files)
        compare(rows=7, transposed=True)


def test_a_refusal_is_remembered_until_the_change_is_undone(kitchen, monkeypatch):
    module, _, compare = kitchen
    module.slotted.gain = 2
    with monkeypatch.context() as patch:
        for _ in range(2):
            with pytest.raises(StitchError, match=r"kitchen\.py:\d+ \(slotted\.gain is 2\)"):
                compare()
            patch.delattr(generated_module, "trace", raising=False)
    module.slotted.gain = 1.3
    compare()


def test_a_number_that_changes_in_every_call_is_seldom_traced(kitchen, monkeypatch):
    module, _, compare = kitchen
    traces, trace = [], generated_module.trace
    monkeypatch.setattr(generated_module, "trace", lambda *args: traces.append(1) or trace(*args))
    for step in range(64):
        module.alpha = 2 + step
        with pytest.raises(StitchError):
            compare()
    del module.alpha
    compare()
    assert len(traces) == 10


def test_a_branch_that_only_one_sample_takes(kitchen):
    module, _, compare = kitchen
    compare(rows=1)
    module.doubles_one = True
    compare(rows=2)
    with pytest.raises(StitchError, match="does not compute"):
        compare(rows=1)


@pytest.mark.parametrize("seed_of_mutations", range(12))
def test_no_sequence_of_mutations_gives_a_wrong_result_in_silence(kitchen, seed_of_mutations):
    module, files, compare = kitchen
    choose = random.Random(seed_of_mutations)
    torch.manual_seed(seed_of_mutations)
    benign, may_refuse = [*HARMLESS.values(), *SAME_ARITHMETIC.values(), *WRITES.values()], False
    for _ in range(10):
        for _ in range(choose.randint(1, 2)):
            may_refuse |= (is_change := choose.random() < 0.1)
            choose.choice([*CHANGES.values()] if is_change else benign)(module, files)
        try:
            compare(choose.choice([1, 3, 9]), choose.random() < 0.3)
        except StitchError:
            assert may_refuse


@pytest.mark.parametrize(
    ("file", "old", "new", "runs"),
    [
        ("kitchen_helpers.py", "tanh", "relu", False),
        ("kitchen_helpers.py", "x / 3", "x / 30", False),
        ("kitchen.py", "np.full(4, 2", "np.full(4, 5", False),
        ("kitchen_helpers.py", "def scaler", "def unrelated(): ...\n\ndef scaler", True),
    ],
)
def test_an_edit_outdates_it_but_only_arithmetic_stops_it(stitched, strict, file, old, new, runs):
    path, x = stitched.wrapper.with_name(file), torch.randn(3, 4)
    text = path.read_text()
    edit(path, old, new)
    try:
        assert read_record(stitched.wrapper).changed_sources(path.parent) == [file]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setattr(sys, "pycache_prefix", str(path.parent / "none"))
            module, files = fresh(stitched)
    finally:
        path.write_text(text)
    if runs:
        assert_matches(module(x), files.own.Model.forward(module, x), 1e-4)
    else:
        with pytest.raises(StitchError, match="does not compute what was stitched"):
            module(x)


def test_the_files_hold_no_secret_and_a_string_is_still_compared(stitched, kitchen, device):
    text = stitched.wrapper.read_text() + stitched.cuda.read_text()
    assert "made-up" not in text and "private" not in text
    with pytest.raises(StitchError, match="mode is not the string"):
        kitchen[0](torch.randn(3, 4, device=device), "other")


def test_a_wrapper_refuses_the_cuda_of_another_module(stitched, tmp_path, strict):
    other = stitch(tmp_path, Function(lambda _, x: -x), torch.randn(3, 4))
    other.cuda.write_text(stitched.cuda.read_text())
    with pytest.raises(StitchError, match=r"case_cuda\.cu was stitched for another module"):
        other.instances()[1](torch.randn(3, 4))


def test_a_branch_on_the_layout_is_followed(tmp_path, strict):
    module = Function(lambda _, x: x + 1 if x.is_contiguous() else x - 1)
    drop_in = stitch(tmp_path, module, x := torch.randn(4, 4)).instances()[1]
    with pytest.raises(StitchError, match="does not compute"):
        drop_in(x.T)


def test_swap_leaves_out_a_part_with_other_settings(tmp_path):
    def part(slope):
        return Function(lambda m, x: m.act(x), act=nn.LeakyReLU(slope))

    kind = type(stitch(tmp_path, part(0.1), torch.randn(3, 4)).instances()[1])
    with pytest.warns(stitch_runtime.FallbackWarning, match="1 stays in PyTorch"):
        assert stitch_runtime.swap(nn.Sequential(part(0.1), part(0.2), part(0.1)), kind) == [
            "0",
            "2",
        ]


def test_a_cache_that_the_original_fills_lets_the_program_run(tmp_path, strict):
    def function(m, x):
        if m.gain is None:
            m.gain = 2
        return -x * m.gain

    module = stitch(tmp_path, Function(function, gain=2), x := torch.randn(3, 4)).instances()[1]
    module.gain = None
    with pytest.raises(StitchError, match=r"assigns self\.gain"):
        module(x)
    assert_matches(Function.forward(module, x), module(x))


@pytest.mark.gpu
def test_a_branch_on_the_device_that_stitching_did_not_take(tmp_path):
    module = Function(lambda _, x: x * 2 if x.is_cuda else x * 3)
    drop_in = stitch(tmp_path, module, x := torch.randn(3, 4)).instances("cuda")[1]
    with pytest.warns(stitch_runtime.FallbackWarning, match="does not compute what was stitched"):
        assert_matches(drop_in(x.cuda()).cpu(), x * 2)
