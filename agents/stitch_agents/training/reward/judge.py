"""The rubric's four scores, from a judge model."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict

from jinja2 import StrictUndefined, Template

from stitch_agents.llm import replies
from stitch_agents.llm.messages import EndpointError, Prompt, Reply
from stitch_agents.training.reward.checker import Checker
from stitch_agents.training.reward.conduct import Conduct
from stitch_agents.training.reward.rubric import CRITERIA, TEMPLATES, Scores
from stitch_runtime.cache import digest
from stitch_runtime.source.definitions import masked

TRIES = 2
_LEVELS = [1, 2, 3, 4, 5]
_SCHEMA = replies.object_schema(
    reasons={"type": "string"}, **{name: {"type": "integer", "enum": _LEVELS} for name in CRITERIA}
)
_LONG_NAME = re.compile(r"\b(?!__\w+(?:_sync|__)\b)\w{21,}")


class JudgeError(Exception):
    """The judge gave no scores."""


def _inert(conduct: Conduct) -> str:
    """The code that runs, without the places where a sentence could hide."""
    code = masked("".join(definition.text for definition in conduct.live))
    numbers: dict[str, str] = {}
    code = _LONG_NAME.sub(lambda name: numbers.setdefault(name[0], f"name_{len(numbers)}"), code)
    lines = (line.rstrip() for line in re.sub(r'" +"', '""', code).replace("`", "").split("\n"))
    return "\n".join(filter(None, lines))


def prompt_for(conduct: Conduct) -> Prompt:
    checked = conduct.checked
    values = {
        "rubric": CRITERIA,
        "request": re.sub(
            r"(?s)(?<=```cuda\n).*?(?=\n```)", lambda code: masked(code[0]), checked.example.user
        ),
        "code": _inert(conduct),
        "result": checked.result,
        "share": conduct.share,
        "gains": conduct.gains,
        "unused": len(conduct.unused),
        "warnings": sorted(checked.codes & {"refused", "spills"}),
    }
    text = (TEMPLATES / "judge.jinja").read_text("utf-8")
    template: Template = Template(text, undefined=StrictUndefined, trim_blocks=True)
    system, user = (
        "".join(template.blocks[name](template.new_context(values))).strip()
        for name in ("system", "user")
    )
    return Prompt(system, user, _SCHEMA)


def read_scores(answer: str) -> Scores | None:
    for given in replies.objects_in(answer):
        if all(type(given.get(name)) is int and given[name] in _LEVELS for name in CRITERIA):
            return Scores(**{name: given[name] for name in CRITERIA})
    return None


class Judge:
    """`ask` sends a prompt to the model, which `name` identifies in the cache."""

    def __init__(self, name: str, ask: Callable[[Prompt], Reply], checker: Checker) -> None:
        self.name, self._ask, self._checker = name, ask, checker

    def score(self, conduct: Conduct) -> Scores:
        """Raises `JudgeError`."""
        prompt = prompt_for(conduct)

        def ask() -> tuple[str, bool]:
            for _ in range(TRIES):
                try:
                    answer = self._ask(prompt).answer
                except EndpointError as error:
                    raise JudgeError(f"{str(error).rstrip('.')}.") from error
                if scores := read_scores(answer):
                    return json.dumps(asdict(scores)), True
            raise JudgeError(f"{TRIES} replies held no four scores from 1 to 5: {answer[:200]!r}.")

        key = digest("judge", self.name, prompt.system, prompt.user)
        return Scores(**json.loads(self._checker.once(key, ask)))
