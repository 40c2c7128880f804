"""Rewrites the two pieces of CUDA syntax that no macro can give a meaning in C++.

It works on preprocessed text, so launches in headers and macros are covered, and it keeps every
line break, so the compiler's messages keep their lines.
"""

import re

_TOKEN = re.compile(
    r"""
    "(?:\\.|[^"\\\n])*" | (?<!\w)'(?:\\.|[^'\\\n])*' | operator\s*<<
    | (?P<launch><<<(?P<config>[^;]*?)>>>)
    | (?P<shared>extern\s+static\s+thread_local\s+(?P<type>[^;\[]*?)(?P<name>\w+)\s*\[\s*\]\s*;)
    """,
    re.VERBOSE,
)
_ALIGNMENT = re.compile(r"__attribute__\s*\(\(aligned\([^()]*\)\)\)|alignas\([^()]*\)")


def _kernel_start(text: str, end: int) -> int:
    """Where the kernel's name begins, given that it ends, template arguments and all, at `end`."""
    at = end
    while text[at - 1].isspace():
        at -= 1
    depth = 0
    while at > 0 and (depth or text[at - 1] in "_:>)" or text[at - 1].isalnum()):
        at -= 1
        depth += (text[at] in ">)") - (text[at] in "<(")
        if depth == 0 and text[at] == "(":
            break
    return at


def hostify(text: str) -> str:
    parts = []
    done = 0
    for token in _TOKEN.finditer(text):
        if token["launch"]:
            start = _kernel_start(text, token.start())
            call = f"[&](auto&... stitch_args) {{ {text[start : token.start()]}(stitch_args...); }}"
            parts += [text[done:start], f"::stitch_host::Launch({token['config']}).run({call})"]
        elif token["shared"]:
            element = _ALIGNMENT.sub("", token["type"])
            memory = "::stitch_host::Scheduler::instance().dynamic_shared()"
            declaration = f"{element}* const {token['name']} = ({element}*){memory};"
            lost_lines = token[0].count("\n") - element.count("\n") * 2
            parts += [text[done : token.start()], declaration + "\n" * lost_lines]
        else:
            continue
        done = token.end()
    return "".join([*parts, text[done:]])
