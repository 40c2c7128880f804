"""In-place writes reach the tensors that they reach in eager PyTorch, whatever the strides."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from helpers import Function, assert_matches, planned, stitch
from stitch_runtime import StitchError

VIEWS_OR_COPIES = [
    lambda a: a.contiguous(),
    lambda a: a.reshape(-1),
    lambda a: a.reshape(a.shape[::-1]),
    lambda a: a.flatten(),
    lambda a: a.to(a.device),
    lambda a: a.type_as(a),
    lambda a: a.float(),
    lambda a: F.dropout(a, 0.5, training=False),
    lambda a: F.alpha_dropout(a, 0.5),
    lambda a: torch.einsum("...i->i...", a),
    lambda a: a.transpose(0, -1),
    lambda a: a.transpose(0, -1),
    lambda a: a[..., ::2],
    lambda a: a[None],
    lambda a: a.unsafe_chunk(2, -1)[-1],
    lambda a: a.diagonal(),
    lambda a: a.data,
    lambda a: a.clone(),
    lambda a: a * 2,
]
WRITES = [
    lambda a, b: a.add_(b.sum()),
    lambda a, b: a.mul_(-2),
    lambda a, b: F.relu(a, inplace=True),
    lambda a, b: a.__setitem__((..., 0), 3),
    lambda a, b: a.copy_(b.amax()),
    lambda a, b: a.masked_fill_(a > 0, 5),
    lambda a, b: torch.neg(a, out=a),
]
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
}


def run(program, x):
    tensors = [x]
    for function, operands in program:
        result = function(*(tensors[n] for n in operands))
        tensors += [result] * (function in VIEWS_OR_COPIES)
    return tensors


def random_program(draw):
    program = []
    while len(program) < 7:
        count = len(run(program, torch.zeros(3, 4)))
        recent, other = max(draw.randrange(count), draw.randrange(count)), draw.randrange(count)
        is_write = len(program) in (2, 4, 6)
        step = draw.choice(WRITES if is_write else VIEWS_OR_COPIES), (recent, other)[: 1 + is_write]
        try:
            run([*program, step], torch.zeros(3, 4))
        except IndexError:  # a vector has no diagonal
            continue
        program.append(step)
    return program


def assert_same_effects(drop_in, original, make_arguments):
    """On what they return, on their arguments and on their buffers."""
    outcomes = []
    for module in (drop_in, original):
        arguments = make_arguments()
        outcomes.append((module(*arguments), arguments, [*module.buffers()]))
    assert_matches(*outcomes, tolerance=0)


@pytest.mark.parametrize("number", [0, 1])
def test_random_programs_do_what_eager_does_in_every_layout(tmp_path, device, strict, number):
    draw = random.Random(number)
    programs = [random_program(draw) for _ in range(8)]
    module = Function(lambda _, fixed, *xs: [fixed.view(2), *map(run, programs, xs)])
    values = torch.randint(
        -4, 5, (8, 3, 4), generator=torch.Generator().manual_seed(number)
    ).float()

    def arguments(layouts, where=device):
        given = (LAYOUTS[name](x.to(where)) for name, x in zip(layouts, values, strict=True))
        return [torch.ones(2, device=where), *given]

    example = arguments(draw.choices([*LAYOUTS], k=8), "cpu")
    made = stitch(tmp_path, module, *example)
    assert made.plan.captured.aliasing["flagged"]
    original, drop_in = made.instances(device)
    for name in LAYOUTS:
        assert_same_effects(drop_in, original, lambda name=name: arguments([name] * 8))


def test_writes_to_shapes_and_to_state(tmp_path, device, strict):
    def function(m, x, y):
        x.contiguous().unsqueeze_(1)
        y.transpose_(0, 1).add_(1)
        m.state.copy_(x.amax())  # which broadcasts and rounds
        rest = y - torch.empty_like(y, dtype=torch.bfloat16).copy_(y)
        return x * 2, rest, m.state * 1

    module = Function(function)
    module.register_buffer("state", torch.zeros(5, dtype=torch.int32))
    x, y = torch.randn(2, 3, 4) * 4
    original, drop_in = stitch(tmp_path, module, x.clone(), y.clone()).instances(device)
    x, y = x.to(device), y.to(device)
    assert_same_effects(drop_in, original, lambda: [x.clone(), y.clone()])
    with pytest.raises(StitchError, match="with these strides"):
        drop_in(LAYOUTS["transposed"](x), y)


def test_an_argument_that_eager_only_reads_is_not_written(tmp_path, device, strict):
    module = Function(
        lambda m, x: x.contiguous().add_(m.w.t().contiguous().neg_()), w=torch.rand(4, 3)
    )
    original, drop_in = stitch(tmp_path, module, torch.randn(3, 4)).instances(device)
    expanded = torch.randn(4, device=device).expand(3, 4)
    assert_matches(drop_in(expanded), original(expanded))


def test_a_write_that_no_other_tensor_could_show_takes_no_flag():
    module = Function(lambda m, x: m.fc(x).flatten().relu_(), fc=nn.Linear(4, 4))
    assert planned(module, torch.randn(3, 4)).captured.aliasing == {}
