"""decode_1b with INT4 weights in groups of 128. The output layer is included."""

from torchao.quantization import Int4WeightOnlyConfig

from quantising import Untied, field, quantise

problem = field("decode_1b_bf16")
get_inputs, get_init_inputs = problem.get_inputs, problem.get_init_inputs


class Model(problem.Model):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed: Untied = Untied(self.embed.weight)
        packing = {"group_size": 128, "int4_packing_format": "tile_packed_to_4d"}
        quantise(self, Int4WeightOnlyConfig(**packing))
