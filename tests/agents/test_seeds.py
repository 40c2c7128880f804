"""A seed chooses trials. It sways neither an honest program's verdict nor the files."""

import pytest

from helpers import codes, job, module_source, write

ONE_NUMBER = "return self.fc(x).tanh().sum()"


@pytest.mark.parametrize("seed_given", range(1, 5))
def test_pytorchs_luck_on_one_output_is_not_held_against_the_candidate(verify, seed_given):
    reordered = "y = x.flip(1).bfloat16() @ self.fc.weight.flip(1).bfloat16().t(); "
    reordered += "return (y.float() + self.fc.bias).tanh().sum()"
    options = {"precision": "fast", "seed": seed_given}
    result = verify(ONE_NUMBER, reordered, options, inputs="torch.randn(2, 32)")
    assert result.correct, result.findings


def test_more_samples_do_not_excuse_a_coarser_candidate(verify):
    coarse = "return self.fc(x.to(torch.float8_e5m2).float().where(x.abs() < 9, x)).tanh().sum()"
    assert verify(ONE_NUMBER, coarse, {"precision": "fast"}).correct is False


def test_every_seed_gives_the_same_files(pool, tmp_path):
    # The constructor draws a constant, and the example draws its own length.
    parts = "nn.Linear(32, 32); self.gain = torch.rand(()).item()"
    inputs = "torch.randn(2, int(torch.randint(3, 99, ())), 32)"
    text, files = module_source("return self.fc(x) * self.gain", inputs=inputs, parts=parts), []
    for seed in (1, 2):
        source = write(tmp_path / str(seed) / "model.py", text)
        assert job(pool, "run", source, seed=seed).correct
        files.append([source.with_name(f"model_cuda.{end}").read_text() for end in ("py", "cu")])
    assert files[0] == files[1]
    assert job(pool, "verify", source, seed=3).correct


def test_a_failure_on_a_fresh_seed_rejects_and_brings_no_other_plan(pool, tmp_path):
    # Outside autocast, bfloat16 is too coarse, but only a large draw of the example shows that.
    body = "with torch.autocast(x.device.type, enabled=False): y = self.fc(x.float())\n"
    body += "        return y + y.sin() * 1e3 * (x > 2e6).all()"
    inputs = "torch.rand(32, 64) + 1 if torch.initial_seed() < 5 else torch.full((32, 64), 3e6)"
    text = module_source(body, inputs=inputs, parts="nn.Linear(64, 64)")
    source = write(tmp_path / "model.py", text.replace("y.sin()", "(y * 1e-4).sin() * 1e4"))
    result = job(pool, "run", source, precision="fast", seed=7)
    assert codes(result)[0] == "wrong-on-fresh-seed" and "replanned" not in codes(result)
