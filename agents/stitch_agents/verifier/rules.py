"""The built-in Verifier: its review of the compiler's draft is the verdict itself."""

from dataclasses import dataclass, replace

from stitch_agents.coder.compiler import Draft
from stitch_agents.jobs import Result, Target
from stitch_agents.models.context import Context
from stitch_agents.models.under_test import ModelUnderTest
from stitch_agents.verifier.generated import GeneratedModule
from stitch_agents.verifier.verify import verify_with_parent
from stitch_compiler.frontends.export import Captured


@dataclass(frozen=True)
class RuleVerifier:
    context: Context
    model: ModelUnderTest
    captured: Captured

    def review(self, draft: Draft) -> Result:
        context = replace(self.context, job=replace(self.context.job, precision=draft.precision))
        if generated := GeneratedModule.at(draft.wrapper):
            generated.start_building(context)
        target = Target(str(draft.wrapper), self.model.name)
        return verify_with_parent(context, self.model, self.captured, target)
