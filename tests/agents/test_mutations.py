"""Faults planted in generated CUDA are caught at their step, or are shown to change nothing."""

import random
import re
import shutil
from pathlib import Path

import pytest
import torch

from helpers import SMALL_MODEL, assert_matches, codes, edit, job, line_with, randomised, write
from stitch_agents.jobs import Status
from stitch_runtime.importing import import_file
from stitch_runtime.source.definitions import masked
from stitch_runtime.source.steps import outline

MODELS = Path(__file__).with_name("models")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

MIXED = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Conv2d(8, 8, 3)
        self.fc, self.norm = nn.Linear(200, 512), nn.LayerNorm(512)

    def forward(self, x):
        y = nn.functional.max_pool2d(self.second(self.first(x)), 2).flatten(1)
        return self.norm(self.fc(y)).softmax(-1)


def get_inputs():
    return [torch.rand(3, 3, 12, 12)]
"""

MUTATIONS = {
    "an index off by one": (
        r"(?<=\bif \(thread >= )|(?<=\w\[)(?=[a-z]+\w* \*)|(?<= [rs] < )",
        "-1 + ",
    ),
    "a dropped bias": (r"\.bias = \w+| \+ (?:bias|shift)_vec\[\w+\]", ""),
    "a swapped operator": (r"(?<=\]) [*+] (?=\w+_v)|(?<=\]) \+(?==)", " -"),
}


def stitched(pool, folder, source):
    result = job(pool, "run", source)
    assert result.correct, result.findings
    return folder


@pytest.fixture(scope="module")
def mixed(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return stitched(pool, folder, write(folder / "model.py", MIXED))


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "mutant"))


def results_of(folder):
    torch.manual_seed(0)
    module = randomised(import_file(folder / "model_cuda.py").Model()).to(DEVICE).eval()
    return [module(torch.randn(batch, 3, 12, 12).to(DEVICE) * 3) for batch in (1, 2, 5)]


@pytest.mark.xdist_group("mixed")
@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("kind", MUTATIONS)
@pytest.mark.usefixtures("strict")
def test_a_seeded_mutation(pool, mixed, tmp_path, kind, number, seed):
    mutant = copy_of(mixed, tmp_path)
    text = (mutant / "model_cuda.cu").read_text()
    pattern, replacement = MUTATIONS[kind]
    places = list(re.finditer(pattern, masked(text)))
    random.Random(seed).shuffle(places)
    start, end = places[number].span()
    (mutant / "model_cuda.cu").write_text(text[:start] + replacement + text[end:])

    result = job(pool, "verify", mutant / "model.py", seed=seed)
    assert "build-error" not in codes(result)
    if result.status != Status.WRONG:
        assert result.correct
        # Such as another shift inside softmax, which changes only the rounding.
        assert_matches(results_of(mutant), results_of(mixed), 1e-6)


@pytest.mark.xdist_group("mixed")
@pytest.mark.parametrize("barrier", [0, 1])
def test_a_lost_barrier(pool, mixed, tmp_path, barrier):
    mutant = copy_of(mixed, tmp_path)
    (header,) = mutant.glob("stitch_*/kernel.cuh")
    parts = header.read_text().split("__syncthreads();")
    parts[barrier : barrier + 2] = ["".join(parts[barrier : barrier + 2])]
    header.write_text("__syncthreads();".join(parts))
    # On a GPU a race can go well a thousand times, so it takes racecheck to be sure.
    result = job(pool, "verify", mutant / "model.py", sanitize=DEVICE == "cuda")
    assert result.status == Status.WRONG
    assert {"wrong-result", "step-diverges", "racecheck"} & set(codes(result))


def fault_one_step(cuda, step, pattern, replacement):
    """Give the step a kernel of its own, with the fault in it."""
    text = cuda.read_text()
    found = outline(text).step(step)
    start = sum(map(len, text.splitlines(keepends=True)[: found.site.line - 1]))
    call = re.compile(r"p\.step\([^;]*;").search(text, start)  # other layers may use its name too
    name = re.search(r"launch_(\w+)", call[0])
    opening = rf"(?:struct {name[1]}_config|__global__ void {name[1]}_kernel)\b"
    shared = re.search(rf"{opening}.*?\n}}\n.*?\n}}\n", text, re.DOTALL)
    own, count = re.subn(pattern, replacement, shared[0].replace(name[1], "faulty"))
    assert count
    faulty = call[0].replace(name[0], "launch_faulty")
    if found.layer.index is not None:  # the statement serves every layer
        faulty = f"if (p.index() == {found.layer.index}) {faulty}\n  else {call[0]}"
    text = text[: call.start()] + faulty + text[call.end() :]
    cuda.write_text(text.replace(shared[0], shared[0] + own))


def assert_blames(result, source, step, python):
    cuda = source.with_name(f"{source.stem}_cuda.cu")
    assert result.status == Status.WRONG, result.findings
    assert {(f.file, f.line) for f in result.findings if f.code == "step-diverges"} == {
        (str(cuda), outline(cuda.read_text()).step(step).site.line),
        (str(source), line_with(source, python)),
    }


@pytest.mark.slow
def test_one_layer_faults_in_mobilenet(pool, tmp_path):
    source = Path(shutil.copy(MODELS / "mobilenet.py", tmp_path))
    cuda = stitched(pool, tmp_path, source) / "mobilenet_cuda.cu"
    good, line = cuda.read_text(), "y = self.project("

    fault_one_step(cuda, "blocks.12.depthwise.0", r"(result.*)6\.0f", r"\1INFINITY")
    assert_blames(job(pool, "verify", source), source, "blocks.12.depthwise.0", line)

    cuda.write_text(good)
    kernel = re.search(r"// last\.0\n.*?\n}\n", good, re.DOTALL)[0]  # on tensor cores
    edit(cuda, kernel, kernel.replace("6.0f", "INFINITY"))
    assert_blames(job(pool, "verify", source), source, "last.0", "return self.head(")


def test_one_layer_without_its_rotary_embedding_in_a_deep_bfloat16_decoder(pool, tmp_path):
    source = Path(shutil.copy(MODELS / "deep_decoder.py", tmp_path))
    cuda = stitched(pool, tmp_path, source) / "deep_decoder_cuda.cu"
    rotation = r"(?<=result\[i\] =)[^;]*"
    fault_one_step(cuda, "layers.29.mul", rotation, lambda m: re.search(r"\w+_vec\[i\]", m[0])[0])
    result = job(pool, "verify", source)
    assert_blames(result, source, "layers.29.mul", "q, k = ")
    assert result.error < result.bound, "only the check of each step can see this one"


def test_a_hand_edit_that_keeps_the_meaning_passes(pool, tmp_path):
    source = write(tmp_path / "model.py", SMALL_MODEL)
    cuda = stitched(pool, tmp_path, source) / "model_cuda.cu"
    edit(cuda, "* 2.0f", "* 4.0f * 0.5f")
    assert job(pool, "verify", source).correct
