"""What a trace would get wrong is captured as eager runs it, or refused on its line."""

import datetime
import inspect
import logging
import random
import time
import uuid

import numpy as np
import pytest
import torch
from torch import nn
from torch.compiler import is_compiling

from helpers import Function, kinds, planned
from stitch_compiler.errors import CaptureError

TOTAL = torch.zeros(4)
GENERATOR = np.random.default_rng(0)


def numpy_noise(_, x):
    noise = np.random.randn(4)  # here
    return x + torch.tensor(noise, dtype=x.dtype)


def rare_branch(_, x):
    return -x if GENERATOR.random() < 1e-9 else x  # here


def fresh_generator(_, x):
    return x * float(np.random.default_rng().random())  # here


def python_draw(_, x):
    return x.roll(random.randrange(1))  # here


def entropy(_, x):
    return x * (uuid.uuid4().int % 2**30)  # here


def clock(_, x):
    return x * (time.time() > 0)  # here


def calendar(_, x):
    return x * datetime.datetime.now().year  # here


def reseeds(_, x):
    torch.manual_seed(0)  # here
    return x + torch.randn_like(x)


def maps(_, x):
    return torch.vmap(torch.sin)(x)  # here


def assigns_data(m, x):
    m.state.data = m.state + x[0]  # here
    return x + m.state


def resizes(_, x):
    return (x * 2).resize_(2, 2)  # here


def takes_storage(_, x):
    return (x * 2).set_(x)  # here


def reshapes_state(m, x):
    return x + m.state.unsqueeze_(0)  # here


def writes_shared_state(m, x):
    m.whole.add_(1)  # here
    return x[:, :2] + m.part


def writes_overlapping(_, x):
    return x[:1].expand(2, 4).masked_fill_(x[:2] > 0, 1)  # here


def writes_some_windows(_, x):
    y = x * 2
    y.unfold(1, 1, 2).add_(1)  # here
    return y


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        *((f, "draws random") for f in (numpy_noise, rare_branch, fresh_generator)),
        *((f, "draws random") for f in (python_draw, entropy)),
        *((f, "reads the clock") for f in (clock, calendar)),
        (reseeds, "seeds PyTorch's generator"),
        (maps, "uses vmap"),
        (assigns_data, r"assigns to \.data"),
        (resizes, "calls resize_"),
        (takes_storage, "calls set_"),
        (reshapes_state, "calls unsqueeze_ on a tensor of the module's"),
        (writes_shared_state, "several of the module's tensors share"),
        (writes_overlapping, "elements overlap"),
        (writes_some_windows, "writes through unfold"),
    ],
)
def test_it_is_refused_with_its_cause_and_line(function, cause):
    module = Function(function)
    module.register_buffer("state", torch.zeros(4))
    module.register_buffer("whole", torch.zeros(4))
    module.register_buffer("part", module.whole[:2])
    with pytest.raises(CaptureError, match=cause) as refusal:
        planned(module, torch.randn(3, 4))
    lines, first = inspect.getsourcelines(function)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    assert (refusal.value.file, refusal.value.line) == (__file__, line)
    assert not torch._C._are_functorch_transforms_active()


def test_a_write_to_a_global_tensor_is_refused():
    with pytest.raises(CaptureError, match="Make it a buffer"):
        planned(Function(lambda _, x: x + TOTAL.add_(x[0])), torch.randn(3, 4))


def test_seeded_draws_and_logging_are_no_obstacle():
    def function(_, x):
        logging.makeLogRecord({})
        np.random.seed(1)
        return x * np.random.rand() * np.random.RandomState(0).rand() * random.Random(1).random()

    assert kinds(planned(Function(function), torch.randn(3, 4))) == ["kernel"]


def test_a_branch_on_being_compiled_is_captured_as_eager_takes_it():
    def function(_, x):
        asked = is_compiling(), torch.compiler.is_exporting(), torch._dynamo.is_compiling()
        return x.sin() if any(asked) else x.cos()

    made = planned(Function(function), torch.randn(3, 4))
    assert [origin.operator for origin in made.captured.origins.values()] == ["cos"]
    assert is_compiling is torch.compiler.is_compiling


def test_capture_works_under_fp32_precision_and_leaves_it_alone():
    def flags():
        cudnn = torch.backends.cudnn
        return [owner.fp32_precision for owner in (cudnn, cudnn.conv, cudnn.rnn)]

    module = Function(lambda m, x: m.conv(x.add_(1)), conv=nn.Conv2d(8, 8, 1))
    with torch.backends.flags(fp32_precision="ieee"):
        before = flags()
        assert "convolution" in kinds(planned(module, torch.randn(2, 8, 16, 16)))
        assert flags() == before


def test_hooks_that_forward_installs_are_not_left_on_the_module(monkeypatch):
    """As transformers does for `output_hidden_states`. A second set would double its results."""
    monkeypatch.setattr("threading.active_count", lambda: 2)  # then a trace undoes the least

    def function(m, x):
        if not hasattr(m, "is_hooked"):
            m.is_hooked = bool(m.fc.register_forward_hook(lambda *_: None))
        return m.fc(x)

    module = Function(function, fc=nn.Linear(4, 4))
    with pytest.raises(CaptureError, match="forward hooks"):
        planned(module, torch.randn(3, 4))
    assert len(module.fc._forward_hooks) == hasattr(module, "is_hooked")
