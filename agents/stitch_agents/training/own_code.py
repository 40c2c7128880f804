"""The built-in Coder's code for some steps, as a language model would reply with it."""

import re

from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.edits.stitched import Stitched
from stitch_runtime.source.definitions import definitions, masked
from stitch_runtime.source.statements import body_of, states_steps


def _unwrapped(code: str) -> str:
    """Where the compiler breaks a long line is nothing that a model should have to learn."""
    for found in reversed(list(re.finditer(r"(?<=[,(])\n +", masked(code)))):
        if found[0] == code[found.start() : found.end()]:
            before = code[: found.start()]
            code = before + " " * before.endswith(",") + code[found.end() :]
    return code


def _parts(program: Stitched) -> set[str]:
    pieces = definitions(program.files[program.cuda])
    statements = (s for piece in pieces if states_steps(piece) for s in body_of(piece)[1])
    return {part.bare for part in (*statements, *(p for p in pieces if not states_steps(p)))} - {""}


def own_code(program: Stitched, steps: tuple[str, ...]) -> str | None:
    """None unless, as a reply, it gives the very program that the Verifier passed."""
    code = _unwrapped(program.as_reply(steps))
    try:
        return code if _parts(program.rewritten(steps, code, True)[0]) == _parts(program) else None
    except RefusedError:
        return None


def restores(own: Stitched, program: Stitched, steps: tuple[str, ...], code: str) -> bool:
    """Whether `code`, which gave `program` these steps, has made it `own` again."""
    return _parts(program) == _parts(own) and code.strip() == own_code(own, steps)
