"""The perplexity of a pretrained model that torchao has quantised, in eager PyTorch and stitched.

usage: python benchmarks/perplexity.py [--format int8] [--model NAME] [--text FILE] [--tokens 1024]

It exits with status 1 if the two differ by more than 0.5%. Without a GPU the kernels run on the
CPU, which takes minutes. A few dozen tokens are too few: rounding to bfloat16 alone then moves
the perplexity by 1%.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torchao import quantization

from stitch_agents import stitch, summary

MOST_DIFFERENCE = 0.005
TEXT = Path(__file__).parents[1] / "docs" / "verification.md"
VERIFIED_TOKENS = 32
"""Of the first call, whose program then serves any length."""
FORMATS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(
        vars(torch)["int4"], quantization.PerGroup(32)
    ),
    "fp8": quantization.Float8WeightOnlyConfig,
    "fp8-activations": lambda: quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow()
    ),
}


@torch.no_grad()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    logits = model(input_ids=tokens, use_cache=False).logits[0, :-1]
    return float(torch.nn.functional.cross_entropy(logits.float(), tokens[0, 1:]).exp())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--text", type=Path, default=TEXT)
    given = parser.parse_args()
    os.environ["STITCH_STRICT"] = "1"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    encoded = tokenizer(given.text.read_text("utf-8"), return_tensors="pt")
    tokens = encoded.input_ids[:, : given.tokens].to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16)
    print(f"{tokens.shape[1]} tokens. In bfloat16: {perplexity(model.to(device), tokens):.4f}")

    quantization.quantize_(model, FORMATS[given.format]())
    eager = perplexity(model, tokens)
    perplexity(stitch(model), tokens[:, :VERIFIED_TOKENS])
    stitched = perplexity(model, tokens)
    difference = stitched / eager - 1
    print(f"In {given.format}: eager {eager:.4f}, Stitch {stitched:.4f}, {difference:+.2%}")
    print(summary(model))
    return int(not abs(difference) <= MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())
