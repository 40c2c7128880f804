import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import ROOT, Function, stitch, write
from scripted import ScriptedServer, advice, cuda
from stitch_agents.coder.edits.stitched import Stitched
from stitch_agents.jobs import Job, JobError, Target, Verify
from stitch_agents.jobs.graph import Graph, Operator
from stitch_agents.llm.records import Options
from stitch_agents.optimize.driver import Optimization
from stitch_agents.training.data import synthesis
from stitch_agents.training.data.faults import with_a_fault
from stitch_agents.training.data.logged import Logged
from stitch_agents.training.data.making import DataMaker
from stitch_agents.training.data.splits import graph_key, split, work_key
from stitch_agents.training.folder import Example
from stitch_agents.training.own_code import own_code
from stitch_agents.training.recipe import DataSettings
from stitch_agents.training.reward.checker import Checker
from stitch_agents.training.stages import examples_for
from stitch_agents.worker.describing import graph_of
from training_cases import POINTWISE, recipe

pytestmark = pytest.mark.xdist_group("training")


def test_built_in_steps_and_seeded_faults_become_examples(prepared):
    written, repaired = prepared.examples("train")
    assert (written.skill, repaired.skill, repaired.origin) == ("write", "repair", "seeded-fault")
    assert written.reply == repaired.reply and "tanh(x[idx]) + y[idx]" in written.reply
    assert "__global__" not in written.user and repaired.failed_code not in repaired.reply
    assert repaired.failed_code.strip() in repaired.user
    # The compiler has no code for these, so they serve GRPO and evaluation only.
    assert [example.reply for example in prepared.examples("held-out")] == [None] * 4


def test_library_steps_and_prepared_weights_have_known_replies_too(tmp_path):
    layers = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(6, 6), nn.LayerNorm(6)]
    module = Function(lambda self, x: self.layers(x).softmax(1), layers=nn.Sequential(*layers))
    pair = stitch(tmp_path, module, torch.randn(2, 8, 8, 8))
    files = {path.name: path.read_text() for path in (pair.cuda, pair.wrapper)}
    program = Stitched(files, pair.wrapper.name, pair.cuda.name)
    described = graph_of(pair.plan.captured, Graph())
    tasks = [program.whole([unit.id], described) for unit in program.units(described)]
    codes = [own_code(program, steps) for steps in tasks]
    assert all(codes) and {"Conv{", "p.prepare("} <= set(re.findall(r"[\w.]+[{(]", "".join(codes)))


def test_prompts_are_the_loops_own_and_logs_keep_only_feedback_that_helped(
    prepared, copy_with, runner, tmp_path
):
    written, repaired = prepared.examples("train")
    source = write(tmp_path / "model.py", POINTWISE)
    coder = [cuda(repaired.failed_code), "No code.", written.reply]
    verifier = [{"route": "retry"}, advice("final")]
    with ScriptedServer(planner=["No plan."], coder=coder, verifier=verifier) as server:
        job, options = (
            Job(Verify(), Target(str(source)), str(tmp_path)),
            Options(from_scratch=True),
        )
        outcome = Optimization(job, server.models(), runner, options).run()
    sent = [request["messages"] for request in server.requests["coder"]]
    assert sent[:2] == [written.prompt.messages, repaired.prompt.messages]

    folder = copy_with(recipe())
    DataMaker(Checker(folder, runner)).make(logs=[Path(outcome.log)])
    first, last = folder.examples("train")
    assert [first.prompt.messages, last.prompt.messages] == [sent[0], sent[2]]
    assert (first.skill, first.reply) == ("write", None)
    assert (last.skill, last.reply) == ("repair", written.reply)
    assert first.problem == written.problem and first.work == written.work

    write(source, POINTWISE.replace("tanh", "sin"))
    (maker := DataMaker(Checker(folder, runner))).make(logs=[Path(outcome.log)])
    assert folder.examples("train") == [replace(last, problem=None, cuda=None)]
    assert [finding.code for finding in maker.findings] == ["not-checkable"]


def test_a_stored_log_of_a_users_own_cuda_serves_the_warm_start():
    log = Logged(ROOT / "tests/optimize/format_1")
    (example,) = log.examples(None)
    assert log.source("match") is None and example.skill == "repair"
    assert "wrong during the timed calls" in example.user and "++calls" in example.failed_code


@pytest.mark.parametrize("shape", [(5,), (4, 6), (2, 4, 6), (2, 4, 5, 5)])
def test_every_synthesised_problem_runs(shape):
    settings = DataSettings(shapes=(shape,), longest=6)
    texts = list(synthesis.sources(settings, 0, 25))
    assert len(texts) > 20 and texts == list(synthesis.sources(settings, 0, 25))
    for text in texts:
        exec(text, names := {})
        assert torch.is_tensor(names["Model"]().eval()(*names["get_inputs"]()))


def test_constant_unstable_and_repeated_problems_are_dropped(copy_with, runner, monkeypatch):
    bodies = ["x.softmax(-1).sum(-1) + y * 0", "x.log() + y", "(x + 1e4) - 1e4 + y"]
    texts = [POINTWISE.replace("torch.tanh(x) + y", body) for body in bodies]
    texts = [text.lstrip() for text in (*texts, POINTWISE, POINTWISE.replace("33", "35"))]
    monkeypatch.setattr(synthesis, "sources", lambda *_: iter(texts))
    maker = DataMaker(Checker(copy_with(recipe(data="synthesise = 2")), runner))
    told = maker.make()
    assert told["dropped"] == {"constant-output": 1, "unstable-output": 2, "same-graph": 1}
    assert told["train"]["problems"] == 1 and maker.findings[0].code == "few-problems"


def test_an_unknown_operator_is_named():
    with pytest.raises(JobError, match="no 'rleu'"):
        next(synthesis.sources(DataSettings(operators=("rleu",)), 0, 1))


def graph(size=4, **calls):
    def operator(call):
        reads = [word for word in call[:-1].partition("(")[2].split(", ") if word.isalpha()]
        return Operator(call, f"float32[{size}]", reads, "model.py:1")

    return Graph(tensors={"x": "", "y": ""}, operators={k: operator(v) for k, v in calls.items()})


def test_graphs_are_the_same_whatever_their_names_sizes_and_constants():
    one = graph(a="mul(x, 2.0)", b="add(a, y)")
    assert graph_key(one) == graph_key(graph(9, c="mul(y, 3.0)", d="add(x, c)"))
    assert graph_key(one) != graph_key(graph(a="add(x, y)", b="mul(a, 2.0)"))
    alike = [graph(a="mul(x, 2.0)"), graph(mul="mul(y, 2.0)"), graph(a="mul(x, 3.0)")]
    keys = [work_key(each, each.behind(each.operators, ())) for each in alike]
    assert keys[0] == keys[1] != keys[2]


def test_the_split_is_by_problem_and_shares_no_step():
    examples = [
        Example(f"graph {n}", "built-in", "write", "", f"{n} {work}", (), True, work=work)
        for n in range(20)
        for work in (f"own {n}", f"other {n}", "a step that all have")
    ]
    train, held_out = split(examples * 2, 0.2, seed=0).values()
    assert (len(train), len(held_out)) == (16 * 3, 4 * 2)
    for key in ("graph", "work"):
        assert {getattr(e, key) for e in train}.isdisjoint(getattr(e, key) for e in held_out)
    assert split(examples[::-1], 0.2, seed=0)["held-out"] == held_out[::-1]


def test_faults_differ_and_leave_comments_alone(prepared):
    comment = "// tanh(x[i]) + at.stream\n"
    code = comment + prepared.examples("train")[0].reply
    broken = list(with_a_fault(code, random.Random(0)))
    assert len({code, *broken}) == len(broken) + 1 > 8
    assert all(each.startswith(comment) for each in broken)


def test_grpo_gets_the_prompts_whose_replies_the_warm_start_leaves_out(copy_with, prepared):
    one = prepared.examples("train")[0]
    examples = [replace(one, graph=str(n)) for n in range(8)]
    examples += [replace(one, graph="0", problem=None), replace(one, graph="0", reply=None)]
    counts = {}
    for share in (0.25, 1):
        folder = copy_with(recipe(sft=f"share = {share}"))
        folder.write_data({"train": examples, "held-out": []}, {})
        sft, grpo = ({*examples_for(folder, stage)} for stage in ("sft", "grpo"))
        counts[share] = len(sft), len(grpo), len(sft | grpo)
    assert counts == {0.25: (3, 7, 10), 1: (9, 9, 10)}
