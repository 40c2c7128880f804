import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, kinds, stitch


def test_every_kind_of_layer(check):
    def function(m, x, state):
        h = state.transpose(0, 1).contiguous()
        return (
            m.lstm(x, (h, h * 2)),
            m.gru(x.transpose(0, 1), h[:2]),
            m.tanh(x),
            m.relu(x)[0][:, -1],
            m.cell(x[:, 0]),
        )

    pair = check(
        function,
        torch.randn(3, 7, 6),
        torch.randn(3, 4, 20),
        lstm=nn.LSTM(6, 20, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(6, 20, 2, dropout=0.5),
        tanh=nn.RNN(6, 70, bias=False, batch_first=True, bidirectional=True),
        relu=nn.RNN(6, 260, nonlinearity="relu", batch_first=True),
        cell=nn.GRUCell(6, 5),
    )
    assert kinds(pair.plan).count("recurrence") == 6


@pytest.mark.parametrize("tensor_cores", ["never", "always"])
def test_fast_precision_leaves_a_layers_input_products_exact(check, tensor_cores):
    check(
        lambda m, x: m.lstm(x * 30),
        torch.randn(3, 7, 16),
        precision="fast",
        options={"tensor_cores": tensor_cores},
        lstm=nn.LSTM(16, 20, 2, batch_first=True),
    )


@pytest.mark.usefixtures("strict")
def test_the_sequence_can_have_any_length(tmp_path, device, monkeypatch):
    def function(m, x):
        m.lstm.flatten_parameters()
        return m.lstm(x)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module = Function(function, lstm=nn.LSTM(4, 136))
    pair = stitch(tmp_path, module, torch.randn(9, 2, 4), axes={("inputs[0]", 0): "length"})
    original, drop_in = pair.instances(device)
    for shape in ((9, 2, 4), (1, 3, 4), (30, 50, 4)):
        x = torch.randn(shape, device=device)
        assert_matches(drop_in(x), original(x))


@pytest.mark.parametrize("state_first", [False, True])
def test_a_python_loop_over_time_is_rolled_up(check, state_first):
    def function(m, x, state):
        outputs = []
        for t in range(x.shape[1]):
            parts = [x[:, t] * 2, state]
            state = m.step(torch.cat(parts[::-1] if state_first else parts, 1)).tanh()
            outputs.append(m.head(state).relu())
        return torch.stack(outputs, 1), state

    parts = {"step": nn.Linear(18, 12), "head": nn.Linear(12, 4)}
    pair = check(function, torch.randn(3, 20, 6), torch.randn(3, 12), **parts)
    assert kinds(pair.plan).count("recurrence") == 1 and len(kinds(pair.plan)) < 9


def test_a_loop_that_feeds_on_its_own_output_stays_unrolled(check):
    def function(m, x, state):
        outputs = []
        for _ in range(9):
            state = m.step(torch.cat([x, state], 1)).tanh()
            outputs.append(x := m.head(state))
        return torch.stack(outputs)

    parts = {"step": nn.Linear(18, 12), "head": nn.Linear(12, 6)}
    pair = check(function, torch.randn(3, 6), torch.randn(3, 12), batches=(), **parts)
    assert "recurrence" not in kinds(pair.plan)
