"""Times `generate()` after `stitch(model)`, beside its default and its compiled static cache.

    python benchmarks/generate.py                       # Llama 3.2 1B's shape, 128 tokens after 128
    python benchmarks/generate.py --cases 8x128 1x8192  # batch x context, one after the other
    python benchmarks/generate.py --shape 8b

Weights are random. Each contender has a process of its own. They warm up side by side, and then
take turns to be timed. A token's time is that of a whole reply over its tokens, prefill included.
Run it twice for the first reply with a warm cache. A later case may use an earlier one's programs.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}
SHAPES["1b"]["tie_word_embeddings"] = True
SHAPES["tiny"] = LLAMA | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
SHAPES["tiny"]["num_hidden_layers"] = 1
CONTENDERS = ("stitch", "stitch-static", "default", "compiled-static")


class Contender:
    def __init__(self, name: str, given: argparse.Namespace) -> None:
        import torch
        import transformers

        self.name, self._given, self._is_stitched = name, given, False
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        shape = SHAPES[given.shape] | ({"num_hidden_layers": given.layers} if given.layers else {})
        config = transformers.LlamaConfig(**shape, max_position_embeddings=131_072, pad_token_id=0)
        with torch.device(self._device):
            made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._model = made.eval()
        self._call: dict[str, Any] = {"do_sample": False}
        self._call["cache_implementation"] = "static" if name.endswith("static") else None

    def _reply(self, tokens: int, **more: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        limits = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        made = self._model.generate(**self._call, **limits, **more)
        getattr(made, "sequences", made).cpu()
        return made, time.perf_counter() - start

    def _logit_errors(self) -> list[float]:
        """Of the prefill and of one step, against eager PyTorch's."""
        call = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
        got = self._reply(2, **call)[0].logits
        parts = (part for part in self._model.modules() if part._compiled_call_impl)
        served = {part: vars(part).pop("_compiled_call_impl") for part in parts}
        want = self._reply(2, **call)[0].logits
        for part, each in served.items():
            part._compiled_call_impl = each
        same = got[0].argmax(-1) == want[0].argmax(-1)
        pairs = (got[0], want[0]), (got[1][same], want[1][same])
        return [round(float((a - b).norm() / b.norm()), 4) for a, b in pairs]

    def warm_up(self, batch: int, context: int) -> dict[str, Any]:
        import torch

        from stitch_agents import stitch

        ids = torch.randint(3, self._model.config.vocab_size, (batch, context), device=self._device)
        self._call |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        start = time.perf_counter()
        if self.name == "compiled-static":  # or it would leave the sizes that have changed open
            torch.compiler.reset()
        if self.name.startswith("stitch") and not self._is_stitched:
            stitch(self._model)
            self._is_stitched = True
        self._reply(self._given.tokens)
        found: dict[str, Any] = {"first_reply_s": round(time.perf_counter() - start, 1)}
        if self._is_stitched:
            found["logit_errors"] = self._logit_errors()
        if self.name != "default":
            self._reply(self._given.tokens)
        return found

    def measure(self) -> dict[str, Any]:
        from stitch_agents import summary

        tokens, repeats = self._given.tokens, self._given.repeats if self.name != "default" else 1
        times = sorted(self._reply(tokens)[1] for _ in range(repeats))
        found: dict[str, Any] = {"ms_per_token": round(times[repeats // 2] / tokens * 1e3, 3)}
        if not self.name.endswith("static"):  # whose cache would have another length
            found["prefill_ms"] = round(min(self._reply(1)[1] for _ in range(2)) * 1e3, 1)
        return found | ({"summary": str(summary(self._model))} if self._is_stitched else {})


def run(name: str, given: argparse.Namespace, together: Any, turn: Any) -> None:
    module, _, attribute = given.around.partition(":")
    around: Callable[[], Any] = getattr(importlib.import_module(module), attribute)
    try:
        contender = Contender(name, given)
        # transformers never shortens a static cache, which would slow a shorter case after it.
        for batch, context in sorted(given.cases, key=lambda each: each[1]):
            which = {"contender": name, "shape": given.shape, "batch": batch, "context": context}
            print(json.dumps(which | contender.warm_up(batch, context)), flush=True)
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait()
            with turn, around():
                print(json.dumps(which | contender.measure()), flush=True)
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait()
    except BaseException:  # the others go on without it
        together.abort()
        raise


def case(text: str) -> tuple[int, int]:
    batch, context = map(int, text.split("x"))
    return batch, context


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("contenders", nargs="*", help=f"of {', '.join(CONTENDERS)} (all)")
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--layers", type=int, help="in place of the shape's")
    parser.add_argument("--cases", nargs="+", type=case, default=[(1, 128)], metavar="BxN")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--around",
        default=f"{contextlib.__name__}:nullcontext",
        help="MODULE:NAME of a context manager to time in, such as one that quiets the machine",
    )
    given = parser.parse_args()
    if unknown := set(given.contenders) - set(CONTENDERS):
        parser.error(f"there is no contender {unknown.pop()}")
    names, spawn = given.contenders or CONTENDERS, multiprocessing.get_context("spawn")
    shared = given, spawn.Barrier(len(names)), spawn.Lock()
    jobs = [spawn.Process(target=run, args=(name, *shared)) for name in names]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    sys.exit(any(job.exitcode for job in jobs))


if __name__ == "__main__":
    main()
