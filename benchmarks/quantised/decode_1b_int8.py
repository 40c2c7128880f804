"""decode_1b with INT8 weights, scaled by row. The output layer is included."""

from torchao.quantization import Int8WeightOnlyConfig

from quantising import Untied, field, quantise

problem = field("decode_1b_bf16")
get_inputs, get_init_inputs = problem.get_inputs, problem.get_init_inputs


class Model(problem.Model):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed: Untied = Untied(self.embed.weight)
        quantise(self, Int8WeightOnlyConfig())
