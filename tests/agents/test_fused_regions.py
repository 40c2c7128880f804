"""A step that stores a tensor and goes on from its unrounded value is judged over both."""

import re

from helpers import codes, edit, job, module_source, stitch, write
from stitch_runtime.importing import import_file

FUSED = """
__global__ void both(const bfloat16* x, bfloat16* shifted, bfloat16* wave, int64_t count) {
  if (const int64_t i = thread_index(); i < count) {
    const float sum = float(x[i]) + 20.0f;
    shifted[i] = bfloat16(sum);
    wave[i] = bfloat16(sinf(sum) + 2.0f);
  }
}

void launch_both(const Launch& at, In<bfloat16> x, Out<bfloat16> shifted, Out<bfloat16> wave) {
  const unsigned grid = blocks_for(x.numel());
  both<<<grid, block_size, 0, at.stream>>>(x.data, shifted.data, wave.data, x.numel());
}

void stitch::define(Program& p) {
  const int64_t batch = p.size("batch", 4);
  auto x = p.input<bfloat16>("x", {batch, 32});
  auto shifted = p.output<bfloat16>("add", {batch, 32});
  auto wave = p.output<bfloat16>("add_2", {batch, 32});
  p.step("both", "model.py:10", launch_both, x, shifted, wave);
}
"""


def test_rounding_that_the_region_magnifies_is_no_fault_and_a_wrong_constant_is(pool, tmp_path):
    body = "return (shifted := x + 20), shifted.sin() + 2"
    text = module_source(body, inputs="torch.randn(4, 32).bfloat16()")
    source = write(tmp_path / "model.py", text)
    model = import_file(source)
    made = stitch(tmp_path, model.Model(), *model.get_inputs())
    made.cuda.write_text(re.sub(r"(?s)(?<=namespace stitch;).*\n}\n", FUSED, made.cuda.read_text()))
    result = job(pool, "verify", source, made.wrapper)
    assert result.correct and result.steps_checked == 1, result.findings

    edit(made.cuda, "sinf(sum)", "sinf(sum * 1.02f)")
    assert "step-diverges" in codes(job(pool, "verify", source, made.wrapper))
