"""Times `generate()` after `stitch(model)`, beside its default and its compiled static cache.

    python benchmarks/generate.py                       # Llama 3.2 1B's shape, 128 tokens after 128
    python benchmarks/generate.py --batch 8
    python benchmarks/generate.py --context 8192
    python benchmarks/generate.py --shape 8b

Weights are random. Each contender has a process of its own. They warm up side by side, and then
take turns to be timed. A token's time is that of a whole reply over its tokens, prefill included.
Run it twice for the first reply with a warm cache.
"""

import argparse
import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
SHAPES["1b"]["tie_word_embeddings"] = True
CONTENDERS = ("stitch", "stitch-static", "default", "compiled-static")


def measure(contender: str, given: argparse.Namespace) -> dict[str, Any]:
    import torch
    import transformers

    from stitch_agents import stitch, summary

    torch.manual_seed(0)
    shape = SHAPES[given.shape] | ({"num_hidden_layers": given.layers} if given.layers else {})
    config = transformers.LlamaConfig(**shape, max_position_embeddings=131_072, pad_token_id=0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(3, config.vocab_size, (given.batch, given.context))
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False}
    call["cache_implementation"] = "static" if contender.endswith("static") else None

    def reply(tokens: int = given.tokens, **more: Any) -> tuple[Any, float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        made = model.generate(**call, max_new_tokens=tokens, min_new_tokens=tokens, **more)
        torch.cuda.synchronize()
        return made, time.perf_counter() - start

    found: dict[str, Any] = {"contender": contender, "gpu": torch.cuda.get_device_name()}
    logits = {"return_dict_in_generate": True, "output_logits": True}
    if is_stitched := contender.startswith("stitch"):
        want = torch.stack(reply(2, disable_compile=True, **logits)[0].logits)
        stitch(model)
    found["first_reply_s"] = round(reply()[1], 1)
    print(found, file=sys.stderr, flush=True)
    if is_stitched:
        got = torch.stack(reply(2, **logits)[0].logits)
        same = (got[0].argmax(-1) == want[0].argmax(-1)).nonzero()[:, 0]
        errors = (
            (a - b).norm() / b.norm() for a, b in ((got[0], want[0]), (got[1, same], want[1, same]))
        )
        found["logit_errors"] = [round(float(error), 4) for error in errors]
    reply()
    module, _, name = given.around.partition(":")
    around: Callable[[], Any] = getattr(importlib.import_module(module), name)
    with FileLock(given.lock), around():
        times = sorted(reply()[1] for _ in range(given.repeats if contender != "default" else 1))
    found["ms_per_token"] = round(times[len(times) // 2] / given.tokens * 1e3, 3)
    if is_stitched:
        found["summary"] = str(summary(model))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="*", help=f"of {', '.join(CONTENDERS)} (all)")
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    for name, default in (("batch", 1), ("context", 128), ("tokens", 128), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--around",
        default=f"{contextlib.__name__}:nullcontext",
        help="MODULE:NAME of a context manager to time in, such as one that quiets the machine",
    )
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.contenders) - set(CONTENDERS):
        parser.error(f"there is no contender {unknown.pop()}")
    if given.lock:
        print(json.dumps(measure(given.contenders[0], given)), flush=True)
        return
    options = [word for word in sys.argv[1:] if word not in CONTENDERS]
    with tempfile.TemporaryDirectory() as scratch:
        common = [*options, "--lock", str(Path(scratch, "turn"))]
        jobs = [
            subprocess.Popen([sys.executable, __file__, contender, *common])
            for contender in given.contenders or CONTENDERS
        ]
        sys.exit(max([job.wait() for job in jobs]))


if __name__ == "__main__":
    main()
