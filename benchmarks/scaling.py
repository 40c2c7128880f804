"""How the time to stitch grows with the graph. See docs/performance.md."""

import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from stitch_compiler.emit.generated_module import emit
from stitch_compiler.errors import CaptureError
from stitch_compiler.frontends.capture import capture
from stitch_compiler.frontends.export import Call
from stitch_compiler.options import Options
from stitch_compiler.plan import plan
from stitch_runtime import build, support


def transformer(layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).eval()


def seconds(module: nn.Module, folder: Path) -> dict[str, float]:
    marks = {"": time.perf_counter()}
    captured = capture(module, Call.of(module, (torch.empty(8, 256, 256),), {}))
    marks["capture"] = time.perf_counter()
    planned = plan(captured, Options())
    marks["plan"] = time.perf_counter()
    text = emit(planned, "torch.nn", "TransformerEncoder", folder / "model_cuda.py")
    (folder / "model_cuda.cu").write_text(f"// {folder}\n{text.cuda}")  # so that no cache has it
    marks["emit"] = time.perf_counter()
    build.build(folder / "model_cuda.cu", "sm_90")
    marks["nvcc"] = time.perf_counter()
    times = [*marks.values()]
    return {stage: marks[stage] - began for stage, began in zip([*marks][1:], times, strict=False)}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        support.install(Path(name))
        seconds(transformer(1), Path(name))  # imports, and the support code
        for layers in (10, 100):
            taken = seconds(transformer(layers), Path(name))
            stages = ", ".join(f"{stage} {s:.1f}" for stage, s in taken.items())
            print(f"{layers} layers: {sum(taken.values()):.1f} s ({stages})", flush=True)
        module, began = transformer(2000), time.perf_counter()
        try:
            seconds(module, Path(name))
        except CaptureError as error:
            print(f"2000 layers: refused after {time.perf_counter() - began:.1f} s: {error}")


if __name__ == "__main__":
    main()
