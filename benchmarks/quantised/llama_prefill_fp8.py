"""llama_prefill with FP8 weights and activations, both scaled by row."""

from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow

from quantising import field, quantise

problem = field("llama_prefill_bf16")
get_inputs, get_init_inputs = problem.get_inputs, problem.get_init_inputs


class Model(problem.Model):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        super().__init__()
        quantise(self, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
