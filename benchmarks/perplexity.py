"""The perplexity of a pretrained model that torchao has quantised, in eager PyTorch and stitched.

usage: python benchmarks/perplexity.py [--format int8] [--model NAME] [--tokens 64]

It exits with status 1 if the two differ by more than 0.5%. Without a GPU the kernels run on the
CPU, which takes minutes.
"""

import argparse
import os
import sys
from typing import Any

import torch
import transformers
from torchao import quantization

from stitch_agents import stitch, summary

MOST_DIFFERENCE = 0.005
TEXT = (
    "A computer stores each number in a fixed amount of memory. When a program needs to keep "
    "billions of numbers, it can save space by using fewer bits for each one. The price is a small "
    "error in every value, and the art is to choose the rounding so that the errors do not matter. "
    "For a language model, a common way to measure the damage is to ask how well it predicts the "
    "next word of an ordinary text, before and after the change."
)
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
    parser.add_argument("--tokens", type=int, default=64)
    given = parser.parse_args()
    os.environ["STITCH_STRICT"] = "1"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoded = transformers.AutoTokenizer.from_pretrained(given.model)(TEXT, return_tensors="pt")
    tokens = encoded.input_ids[:, : given.tokens].to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16)
    print(f"{tokens.shape[1]} tokens. In bfloat16: {perplexity(model.to(device), tokens):.4f}")

    quantization.quantize_(model, FORMATS[given.format]())
    eager = perplexity(model, tokens)
    stitched = perplexity(stitch(model), tokens)
    difference = stitched / eager - 1
    print(f"In {given.format}: eager {eager:.4f}, Stitch {stitched:.4f}, {difference:+.2%}")
    print(summary(model))
    return int(not abs(difference) <= MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())
