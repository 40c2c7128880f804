"""`forward` may change the precision of its own operators."""

import pytest
import torch
from torch import nn

from helpers import Function, assert_matches, stitch
from stitch_runtime.dropin import binding_of
from stitch_runtime.errors import NotCompiledError


def convolve(m, x):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=m.allows_tf32):
        return m.conv(x)


def test_tf32_that_forward_turns_off_is_not_used(tmp_path, strict, device):
    module = Function(convolve, conv=nn.Conv2d(16, 16, 3), allows_tf32=False)
    x = torch.randn(2, 16, 8, 8)
    stitched = stitch(tmp_path, module, x, options={"tensor_cores": "always"})
    original, drop_in = stitched.instances(device)
    assert_matches(drop_in(x.to(device)), original(x.to(device)))
    assert not (stitched.plan.uses_tf32 or binding_of(drop_in)._engine.flags)


def test_a_tf32_program_is_refused_once_forward_turns_it_off(tmp_path, strict):
    module = Function(convolve, conv=nn.Conv2d(16, 16, 3), allows_tf32=True)
    x = torch.randn(2, 16, 8, 8)
    drop_in = stitch(tmp_path, module, x, options={"tensor_cores": "always"}).instances()[1]
    drop_in.allows_tf32 = False
    with pytest.raises(NotCompiledError, match="TF32 is off"):
        drop_in(x)


def test_autocast_in_forward_is_followed_and_a_change_is_noticed(tmp_path, strict):
    def function(m, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=m.is_mixed):
            y = m.fc(x)
            with torch.autocast(x.device.type, enabled=False):
                return y, m.fc(x)

    module, x = Function(function, fc=nn.Linear(8, 8), is_mixed=True), torch.randn(3, 8)
    original, drop_in = stitch(tmp_path, module, x).instances()
    assert_matches(drop_in(x), original(x))
    drop_in.is_mixed = False
    with pytest.raises(NotCompiledError, match="does not compute what was stitched"):
        drop_in(x)
