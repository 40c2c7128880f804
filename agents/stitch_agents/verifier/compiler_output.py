"""Turns what nvcc, g++ and compute-sanitizer print into findings on the lines that they name."""

import re
from pathlib import Path

from stitch_agents.jobs import Finding

MAX_FINDINGS = 10
_ERROR = re.compile(
    r"^(?:\[\d+/\d+\] )?(?P<file>[^\n]+?)(?:\((?P<nvcc>\d+)\)|:(?P<gcc>\d+)(?::\d+)?): "
    r"(?:fatal |catastrophic )?error[^:\n]*: (?P<text>.*)$",
    re.MULTILINE,
)
_SPILL = re.compile(
    r"Function properties for (?P<symbol>\S+)\s+\d+ bytes stack frame, "
    r"(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
    r"(?:\s+ptxas info +: Used (?P<registers>\d+) registers)?"
)
_DEVICE_FUNCTION = re.compile(
    r"//.*|/\*[\s\S]*?\*/|\b__(?:global|device)__\b(?:__\w+__\s*\([^;{]*?\)|[^;{(])*?"
    r"\b(?!__)(\w+)\s*\([^;{]*\{"
)
_PLACE = re.compile(r" in (?P<file>[^\n]+?\.(?:cu|cuh|h|py)):(?P<line>\d+)")
_LIBRARY_RACE = re.compile(r"Race reported between \w+ access at nvjet_")
_RACE_TOTALS = re.compile(r"RACECHECK SUMMARY: .*\((\d+) errors?, (\d+) warnings?\)")


def compiler_findings(
    log: str, source: Path, line: int = 1, folder: Path = Path()
) -> list[Finding]:
    """An error inside a header goes on the line of `source` that led there, if the log says.

    `folder` is where the compiler ran.
    """
    findings = []
    for error in _ERROR.finditer(log):
        file, number = folder / error["file"], int(error["nvcc"] or error["gcc"])
        text = error["text"].strip()
        if file.name != source.name:
            name = re.escape(source.name)
            after = log[error.end() :].partition(": error")[0]
            led = re.search(rf"at line (\d+) of [^\n]*{name}", after)
            if led or source.parent not in file.parents:
                text = f"{text} ({file.name}:{number})"
                file, number = source, int(led[1]) if led else line
        findings.append(Finding("build-error", "error", text, str(file), number))
    return list(dict.fromkeys(findings))[:MAX_FINDINGS]


def _device_functions(texts: dict[Path, bytes]) -> list[tuple[str, str, int]]:
    """The name, file and line of each."""
    return [
        (found[1], str(path), text.count("\n", 0, found.start(1)) + 1)
        for path, data in texts.items()
        for text in [data.decode(errors="replace")]
        for found in _DEVICE_FUNCTION.finditer(text)
        if found[1]
    ]


def spill_findings(log: str, texts: dict[Path, bytes]) -> list[Finding]:
    """From `ptxas -v`, on each function's definition in `texts`, whose first is the main file."""
    places = _device_functions(texts)
    worst: dict[tuple[str, str, int], re.Match[str]] = {}
    for spill in sorted(_SPILL.finditer(log), key=lambda spill: -int(spill["stores"])):
        symbol = spill["symbol"]
        named = [p for p in places if p[0] == symbol or f"{len(p[0])}{p[0]}" in symbol]
        if int(spill["stores"]):
            unknown = (symbol, str(next(iter(texts))), 1)
            worst.setdefault(min(named, key=lambda p: symbol.find(p[0]), default=unknown), spill)
    return [
        Finding(
            "spills",
            "warning",
            f"{name} spills{f' at {count} registers' if (count := spill['registers']) else ''}: "
            f"{spill['stores']} bytes stored to local memory and {spill['loads']} loaded, per "
            "thread. Keep fewer values alive, unroll less, or relax __launch_bounds__.",
            file,
            line,
        )
        for (name, file, line), spill in worst.items()
    ][:MAX_FINDINGS]


def has_only_library_races(log: str) -> bool:
    """Whether racecheck finished, and all that it counted lies within cuBLASLt's own kernels."""
    totals = _RACE_TOTALS.search(log)
    return bool(totals and 0 < len(_LIBRARY_RACE.findall(log)) == sum(map(int, totals.groups())))


def sanitizer_findings(
    log: str, tool: str, sources: list[Path], default: tuple[str, int]
) -> list[Finding]:
    """One finding for each kind of fault and line, however many threads met it."""
    functions = _device_functions(
        {path: path.read_bytes() for path in sources[:1] if path.is_file()}
    )
    by_name = {path.name: path for path in reversed(sources)}
    lines = (line[9:].strip() for line in log.splitlines() if line.startswith("========="))
    found: dict[tuple[str, str, int], Finding] = {}
    for report in "\n".join(lines).split("\n\n"):
        head = re.search(r"(Invalid|Misaligned|Out-of-range|Race reported)[^\n]*", report)
        if head is None or _LIBRARY_RACE.match(head[0]):
            continue
        places = [
            (by_name.get(Path(p["file"]).name), int(p["line"])) for p in _PLACE.finditer(report)
        ]
        own = [(str(path), line) for path, line in places if path]
        main = [place for place in own if place[0] == str(sources[0])]
        file, line = (main or own or [default])[0]
        if tool == "racecheck" and not own:
            text = f"A race on shared memory, in code without source lines. {head[0][:300]}"
        elif tool == "racecheck":
            others = sorted({str(number) for _, number in main or own} - {str(line)}, key=int)
            partner = ", ".join(others) or line
            text = f"A race on shared memory with line {partner}: a barrier is missing."
        else:
            detail = re.search(r"(?:Address|Access)[^\n]* is ([^\n]*)", report)
            text = f"{head[0]}{f': the address is {detail[1]}' if detail else ''}."
        found.setdefault((head[1], file, line), Finding(tool, "error", text, file, line))
        for name, source, start in functions if own and not main else ():
            if re.search(rf"\b{name}[(<]", report):  # it is inlined there, from a header
                told = f"In {Path(file).name}:{line}, from {name}: {text}"
                found.setdefault(
                    (head[1], source, start), Finding(tool, "error", told, source, start)
                )
    return list(found.values())[:MAX_FINDINGS]
