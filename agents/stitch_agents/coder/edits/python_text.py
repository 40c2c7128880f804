"""Changes one literal in a Python file, and nothing around it."""

import ast
import re
from collections.abc import Collection


def _span(text: str, first: ast.expr, last: ast.expr) -> tuple[int, int]:
    lines = text.split("\n")

    def offset(line: int, column: int) -> int:  # the parser counts columns in bytes
        within = len(lines[line - 1].encode(errors="replace")[:column].decode())
        return sum(len(earlier) + 1 for earlier in lines[: line - 1]) + within

    assert last.end_lineno is not None and last.end_col_offset is not None
    return offset(first.lineno, first.col_offset), offset(last.end_lineno, last.end_col_offset)


def parse(text: str) -> ast.Module:
    return ast.parse(text.encode(errors="replace").decode())


def with_literal(text: str, node: ast.expr, value: object) -> str:
    """Whatever `value` holds, the file then has it as data."""
    spelled = repr(value)
    if isinstance(value, str) and value.replace("\n", "").replace("\t", "").isprintable():
        escaped = re.sub(r'"(?=""|"?\Z)', r'\\"', value.replace("\\", "\\\\"))
        spelled = f'"""{escaped}"""'
    if ast.literal_eval(spelled) != value:
        raise ValueError("the value cannot be written as a literal")
    start, end = _span(text, node, node)
    return text[:start] + spelled + text[end:]


def record_of(wrapper: str) -> ast.Dict:
    for statement in parse(wrapper).body:
        match statement:
            case ast.Assign([ast.Name("RECORD")], ast.Dict() as record):
                return record
    raise ValueError("the wrapper has no RECORD")


def without_fallbacks(wrapper: str, steps: Collection[str]) -> str:
    """The wrapper without its record of the operators that these steps ran in PyTorch."""

    def entries(table: ast.Dict) -> dict[str, tuple[ast.expr, ast.expr]]:
        pairs = zip(table.keys, table.values, strict=True)
        return {ast.literal_eval(key): (key, value) for key, value in pairs if key}

    for step in steps:
        whole = entries(record_of(wrapper)).get("fallbacks")
        fallbacks = entries(whole[1]) if whole and isinstance(whole[1], ast.Dict) else {}
        if whole and step in fallbacks:
            start, end = _span(wrapper, *(fallbacks[step] if len(fallbacks) > 1 else whole))
            wrapper = wrapper[:start].rstrip() + re.sub(r"\A\s*,", "", wrapper[end:])
    return wrapper
