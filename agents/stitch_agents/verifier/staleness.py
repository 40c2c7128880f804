"""Whether a generated module is out of date: whether it would hand the example to the original."""

from pathlib import Path

import torch

from stitch_agents.jobs import Finding
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import EXAMPLE_SEED, ModelUnderTest
from stitch_agents.verifier.generated import GeneratedModule
from stitch_runtime import trees
from stitch_runtime.errors import NotCompiledError
from stitch_runtime.generated import GeneratedClass


def _was_stitched_from(generated: GeneratedModule, model: ModelUnderTest) -> bool:
    file, name = generated.record.original
    if isinstance(model.home, Path):
        is_home = (generated.wrapper.parent / file).resolve() == model.home.resolve()
        return is_home and name == model.name
    return (file, name) == (model.home, model.name)


def _refusal(context: Context, model: ModelUnderTest, generated: GeneratedModule) -> str | None:
    """The runtime's own test, so that the answer is true of the user's program too."""
    bound = GeneratedClass(generated.wrapper, generated.record, model.kind)
    module = model.build(EXAMPLE_SEED)
    examples = model.examples(module, EXAMPLE_SEED)
    module.to(context.device)
    for example in examples:
        given = trees.map_tensors((example.args, example.kwargs), lambda t: t.to(context.device))
        try:
            with torch.no_grad(), model.serving(context.device):
                call = bound.call(*given)
                verdicts = [bound.judge(module, call, n) for n in bound.traces_for(call.sizes)]
        except NotCompiledError as error:
            return str(error)
        if refusal := next((verdict.refusal for verdict in verdicts if verdict.refusal), None):
            return refusal
    return None


def out_of_date(
    context: Context, model: ModelUnderTest, generated: GeneratedModule
) -> Finding | None:
    context.report("Comparing with what was stitched", user_code=True)
    refusal = _was_stitched_from(generated, model) and _refusal(context, model, generated)
    if not refusal:
        return None
    message = f"{generated.cuda.name} is out of date: {refusal}. Stitch it again."
    return Finding("stale-pair", "warning", message, model.target.file, model.line)
