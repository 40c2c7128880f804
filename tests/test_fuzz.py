"""Seeded fuzzing of what reads a model's replies, a tool's output, or a file that others wrote.

Most inputs are real samples with a few pieces cut, repeated or replaced. A parser may refuse one in
its own way, and what it returns must make sense.
"""

import gzip
import json
import math
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import ROOT, write
from stitch_agents.coder.edits.program import RefusedError
from stitch_agents.coder.language_model import read_code
from stitch_agents.jobs import JobError, Target
from stitch_agents.jobs.settings import read_settings
from stitch_agents.jobs.workers import crash_stack
from stitch_agents.llm.messages import without_reasoning
from stitch_agents.planner.task_list import read_plan
from stitch_agents.verifier import compiler_output
from stitch_agents.verifier.language_model import read_advice
from stitch_profiles import cupti, database, ncu, ncu_csv, page
from stitch_profiles.reading import Reading
from stitch_profiles.records import Place, ProfileError
from stitch_profiles.sources import Workspace
from stitch_runtime.errors import StitchError
from stitch_runtime.record import read_record

pytestmark = pytest.mark.filterwarnings("ignore:invalid escape", "ignore::SyntaxWarning")

CAPTURES = ROOT / "tests/profiles/captures"
ODD = [
    *("", "\n", "\r\n", "\0", "\ufeff", "é", '"', ",", ":", "(", ")", "[", "]", "{", "}", "\\"),
    *("0", "-1", "1.5", "1e999", "nan", "9" * 30, "²", "null", "None", "true", "[]", "{}", "```"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(ODD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(ODD), inner),
    max_leaves=4,
)


def fuzz(examples, *strategies):
    return lambda test: settings(max_examples=examples)(given(*strategies)(test))


def damaged(sample):
    """`sample` with up to four of its words, numbers or marks replaced, and perhaps cut short."""
    pieces = re.findall(r"\w+|.", sample, re.DOTALL)
    places = st.integers(0, len(pieces) - 1)
    new = st.sampled_from(ODD) | places.map(pieces.__getitem__)

    def apply(changes, end):
        return "".join(changes.get(at, piece) for at, piece in enumerate(pieces[:end]))

    return st.builds(apply, st.dictionaries(places, new, max_size=4), st.none() | places)


@st.composite
def with_value(draw, tree):
    """A JSON tree with any value in place of one of its own."""
    if not (isinstance(tree, dict | list) and tree) or draw(st.integers(0, 4)) == 4:
        return draw(VALUES)
    changed = tree.copy()
    key = draw(st.sampled_from([*tree] if isinstance(tree, dict) else range(len(tree))))
    changed[key] = draw(with_value(tree[key]))
    return changed


PLAN = {"tasks": [{"title": "Fuse", "steps": ["norm", "fc"], "technique": "tiling"}]}
ADVICE = {"diagnosis": "Slow.", "advice": "Tile it.", "route": "optimize"}
CODE = "<think>```cuda\n__global__ void a();\n```</think>So:\n```cuda\n__global__ void b() {}\n```"


def answers(value):
    typed = with_value(value).map(json.dumps)
    return typed | damaged(f"Here:\n```json\n{json.dumps(value)}\n```")


@fuzz(200, answers(PLAN))
def test_a_plan_names_only_steps_that_exist(answer):
    for task in read_plan(answer, lambda name: [name] * (name in ("norm", "fc"))) or ():
        assert task.title and task.steps and {*task.steps} <= {"norm", "fc"}


@fuzz(200, answers(ADVICE))
def test_advice_takes_only_a_route_that_is_open(answer):
    advice = read_advice(answer, ("optimize", "next"))
    assert advice is None or advice.route in ("optimize", "next")


@fuzz(200, damaged(CODE), st.booleans())
def test_code_is_a_part_of_the_reply(reply, is_cut_short):
    with suppress(RefusedError):
        code = read_code(without_reasoning(reply), is_cut_short)
        assert "__global__" in code and all(line in reply for line in code.split("\n"))


SOURCE = Path("/work é/a.cu")
BUILD_LOG = """/work é/a.cu(12): error: identifier "two" is undefined
/usr/include/b.h(7): error: no instance matches
          detected during instantiation of "void f()" at line 30 of /work é/a.cu
/work é/inner/c.cuh:3:9: fatal error: d.h: No such file or directory
ptxas info    : Function properties for _Z7crowdedPf
    256 bytes stack frame, 260 bytes spill stores, 264 bytes spill loads
ptxas info    : Used 32 registers
========= Invalid __global__ read of size 4 bytes
=========     at crowded(float *)+0x90 in a.cu:2
=========     Address 0x7f00 is out of bounds
=========
========= Error: Race reported between Write access at crowded(float *)+0x90 in a.cu:1
=========     and Read access at crowded(float *)+0xf0 in a.cu:2 [128 hazards]
Stack (most recent call first):
  File "/work \\xe9/a.py", line 4 in forward
"""


def from_tools(log):
    return [
        compiler_output.compiler_findings(log, SOURCE),
        compiler_output.spill_findings(log, {SOURCE: b"__global__ void crowded(float* x) {}"}),
        compiler_output.sanitizer_findings(log, "memcheck", [SOURCE], (str(SOURCE), 1)),
        compiler_output.sanitizer_findings(log, "racecheck", [SOURCE], (str(SOURCE), 1)),
    ]


def test_the_undamaged_log_gives_findings():
    assert [*map(len, from_tools(BUILD_LOG))] == [3, 1, 2, 2]
    assert crash_stack.read(BUILD_LOG, [SOURCE.parent])[1] == ("/work é/a.py", 4)


@fuzz(400, damaged(BUILD_LOG))
def test_a_tools_findings_each_have_a_place(log):
    for findings in from_tools(log):
        assert len(findings) <= compiler_output.MAX_FINDINGS
        assert all(finding.file and finding.line >= 0 for finding in findings)
    said, place = crash_stack.read(log, [SOURCE.parent])
    assert log.startswith(said) and (place is None or place[0].startswith(str(SOURCE.parent)))


def damaged_cells(name):
    rows = (CAPTURES / name).read_text().split('","')
    changes = st.dictionaries(st.integers(0, len(rows) - 1), st.sampled_from(ODD), max_size=30)
    return changes.map(lambda new: '","'.join(new.get(at, cell) for at, cell in enumerate(rows)))


@fuzz(100, damaged_cells("planted.raw.csv"), damaged_cells("planted.transpose.csv"))
def test_counters_are_finite(raw, source):
    with suppress(ProfileError):
        for launch in ncu_csv.read_launches(raw)[:2]:
            found = ncu.counters_of(launch, source, lambda file, line, _: Place(file, line))
            figures = [found.compute, found.uncoalesced, *(line.share for line in found.lines)]
            assert all(map(math.isfinite, figures))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_capture(path):
    profile = Reading(path, Workspace([CAPTURES])).profile()
    assert all(math.isfinite(run.ms) and math.isfinite(run.kernel_ms) for run in profile.runs)
    assert "<html" in page.render(profile)


CELLS = st.sampled_from([None, 0, -1, 2**63 - 1, -(2**63), 1.5, b"\xff", *ODD])


@pytest.mark.parametrize("name", ["planted.sqlite", "gated_mlp.sqlite"])
@fuzz(25, st.data())
def test_a_damaged_export_is_read_or_refused(scratch, name, data):
    path = Path(shutil.copy(CAPTURES / name, scratch))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        present = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
        tables = [table for table in database.COLUMNS if table in present]
        for table in data.draw(st.lists(st.sampled_from(tables), max_size=3)):
            columns = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            column = data.draw(st.sampled_from(columns))
            every = data.draw(st.sampled_from([1, 2, 7, 50]))
            change = f'UPDATE {table} SET "{column}" = ? WHERE rowid % {every} = 0'
            connection.execute(change, [data.draw(CELLS)])
    with suppress(ProfileError):
        read_capture(path)


TRACE = json.loads(gzip.decompress((CAPTURES / "generate.json.gz").read_bytes()))
KINDS = ("kernel", "gpu_memcpy", "cuda_runtime", "user_annotation")
EVENTS = [next(e for e in TRACE["traceEvents"] if e.get("cat") == kind) for kind in KINDS]


@fuzz(80, with_value({"traceEvents": EVENTS, "deviceProperties": TRACE["deviceProperties"]}))
def test_a_damaged_trace_is_read_or_refused(scratch, trace):
    write(scratch / "trace.json", json.dumps(trace))
    (scratch / "trace.sqlite").unlink(missing_ok=True)
    with suppress(ProfileError):
        cupti.convert(scratch / "trace.json", scratch / "trace.sqlite")
        read_capture(scratch / "trace.sqlite")


SETTINGS = """[tool.stitch]
timeout = 5
dynamic = ["x:1"]
environment = ["A"]
inputs = {"model.py:Model" = "model.py:make"}
[[tool.stitch.pairs]]
reference = "model.py:Model"
candidate = "model.py:Fast"
sources = ["*.py"]
build = "make"
"""


@fuzz(300, damaged(SETTINGS))
def test_settings_are_read_or_refused_on_a_line(scratch, text):
    path, model = write(scratch / "pyproject.toml", text), write(scratch / "model.py", "")
    try:
        found = read_settings(Target(str(model)))
    except JobError as error:
        (finding,) = error.findings
        assert finding.file == str(path) and 0 < finding.line <= text.count("\n") + 1
    else:
        assert found.timeout > 0


@fuzz(200, damaged((ROOT / "tests/agents/format_1/model_cuda.py").read_text()))
def test_a_damaged_record_is_read_or_refused(scratch, text):
    with suppress(StitchError):
        if record := read_record(write(scratch / "model_cuda.py", text)):
            assert isinstance(record.cuda, str) and isinstance(record.open_axes(), list)
            assert {*record.changed_sources(scratch)} <= {*record.sources}
