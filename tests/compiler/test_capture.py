import pytest
import torch
from torch import nn

from helpers import Function, kinds, planned
from stitch_compiler.errors import CaptureError


def test_the_batch_axis_is_open_even_if_the_example_has_one_sample():
    made = planned(Function(lambda _, x, mask: x * mask), torch.randn(1, 5), torch.randn(5))
    assert made.captured.axes == {("inputs[0]", 0): "batch"}
    assert made.assumptions.limits == {"batch": (0, None)}


def test_len_leaves_the_batch_open():
    made = planned(Function(lambda _, x: x.view(len(x), -1) * len([1, 2])), torch.randn(3, 2, 5))
    assert made.captured.axes == {("inputs[0]", 0): "batch"}
    assert "len" not in globals()


def test_a_compiled_function_inside_forward_is_traced_as_it_was_written():
    def never(*_):
        raise AssertionError

    inner = torch.compile(lambda x: x.sin() + 1, backend=never)
    assert kinds(planned(Function(lambda _, x: inner(x)), torch.randn(3, 5))) == ["kernel"]


def test_a_write_through_data_is_state():
    module = Function(lambda m, x: x + m.mean.data.add_(x.mean(0)))
    module.register_buffer("mean", torch.zeros(5))
    assert list(planned(module, torch.randn(3, 5)).captured.updates) == ["mean"]


def test_a_distribution_is_told_how_to_drop_its_check():
    module = Function(lambda _, x: torch.distributions.Normal(x, 1, True).log_prob(x))
    with pytest.raises(CaptureError, match="validate_args=False"):
        planned(module, torch.randn(3, 5))


class Keywords(nn.Module):
    def forward(self, x, scale=2, *, shift=0, **others):
        return x * scale + shift + others["bias"]


def test_the_batch_axis_is_open_in_a_call_that_fills_variable_keywords():
    module = Keywords()
    made = planned(module, torch.randn(3, 5), bias=torch.randn(3, 1), shift=1, unused=None)
    assert made.captured.axes == {("x", 0): "batch", ("others['bias']", 0): "batch"}
    assert "forward" not in vars(module)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6, num_layers=2)

    def forward(self, x, hidden):
        self.gru.flatten_parameters()
        return self.gru(x, hidden)[0].tanh()


def test_the_batch_axis_of_a_sequence_first_model_is_its_second():
    made = planned(Recurrent(), torch.randn(5, 3, 4), torch.randn(2, 3, 6))
    assert made.captured.axes == {("x", 1): "batch", ("hidden", 1): "batch"}
    assert kinds(made).count("recurrence") == 2


def test_a_model_that_fixes_its_batch_is_compiled_for_that_alone():
    assert planned(Function(lambda _, x: x.view(4, 3) + 1), torch.randn(2, 6)).graph.sizes == []


@pytest.mark.parametrize(
    ("function", "limits", "conditions"),
    [
        (lambda _, x: x * 2 if x.shape[0] > 8 else x + 1, (0, 8), []),
        (lambda _, x: x * 2 if x.shape[0] == 1 else x + 1, (2, None), []),
        (lambda _, x: x.squeeze() + 1, (2, None), []),
        (lambda _, x: x.sum(0), (1, None), []),
        (lambda _, x: x * 2 if x.shape[0] % 3 else x + 1, (1, None), ["batch % 3 != 0"]),
    ],
)
def test_what_tracing_assumed_of_the_batch_is_recorded(function, limits, conditions):
    made = planned(Function(function), torch.randn(4, 5))
    assert made.assumptions.limits == {"batch": limits}
    found = made.captured.symbols.conditions()
    for batch in range(2, 12):
        given = [eval(text, {"batch": batch}) for text in found]
        assert all(given) == all(eval(text, {"batch": batch}) for text in conditions)


def branches(_, x):
    if x.sum() > 0:
        return x
    return -x


def test_a_branch_on_a_value_is_refused_on_its_line():
    with pytest.raises(CaptureError, match="depends on a tensor's values") as refusal:
        planned(Function(branches), torch.randn(4, 5))
    assert (refusal.value.file, refusal.value.line) == (
        __file__,
        branches.__code__.co_firstlineno + 1,
    )


def counts(module, x):
    module.calls += 1
    return x * module.calls


def rebinds(module, x):
    module.hidden = x + 1
    return module.hidden


@pytest.mark.parametrize(("function", "name"), [(counts, "calls"), (rebinds, "hidden")])
def test_state_outside_buffers_is_refused_on_its_line(function, name):
    with pytest.raises(CaptureError, match=f"assigns self.0.{name}") as refusal:
        planned(nn.Sequential(Function(function, calls=0, hidden=None)), torch.randn(4, 5))
    line = function.__code__.co_firstlineno + 1
    assert (refusal.value.file, refusal.value.line) == (__file__, line)


def test_hooks_are_refused_since_a_program_would_skip_them():
    module = Function(lambda m, x: m.fc(x), fc=nn.Linear(5, 5))
    module.fc.register_forward_hook(lambda *_: None)
    with pytest.raises(CaptureError, match="fc has forward hooks"):
        planned(module, torch.randn(4, 5))
