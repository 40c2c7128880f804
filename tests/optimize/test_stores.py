"""Retrieval, the memory and the log, and that what earlier releases stored still opens."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from helpers import write
from scripted import Failure, ScriptedServer
from stitch_agents.jobs import JobError, Status, parse
from stitch_agents.jobs.data_dir import data_folder
from stitch_agents.llm.log import RunLog, Transcript
from stitch_agents.llm.memory import Lesson, Memory
from stitch_agents.llm.retrieval.library import Library
from stitch_agents.llm.retrieval.passages import LENGTH, read_passages
from stitch_agents.verifier import feedback
from stitch_profiles.records import Profile
from stitch_server.cli import invoke

STORED = Path(__file__).with_name("format_1")


def sources(query, library=None):
    return [passage.source for passage in (library or Library()).search(query)[0]]


@pytest.mark.parametrize(
    ("query", "source"),
    [
        ("latency-bound, 88% uncoalesced", "profiling.md"),
        ("fuse the bias into the linear's epilogue", "cublaslt.md"),
        ("NVIDIA B200, sm_100", "blackwell.md"),
        ("conv2d batch_norm relu", "cudnn.md"),
        ("H200 TMA", "hopper.md"),
    ],
)
def test_the_built_in_notes_answer_offline(query, source):
    assert sources(query)[0].startswith(f"stitch/{source}: ")
    assert not data_folder().exists()


@pytest.mark.parametrize("query", ["", '" OR (', "zzyzx*", "NEAR(a b) -"])
def test_no_query_is_taken_for_search_syntax(query):
    assert Library().search(query)[1] == []


def test_a_folder_is_indexed_refreshed_and_forgotten(tmp_path, capsys):
    guide = write(tmp_path / "docs/guide.md", "# Quokka tiles\nOur quokka kernels use 96 threads.")
    write(tmp_path / "docs/api/page.html", "<script>wombat</script><h2>Emu</h2><p>A &lt;numbat&gt;")
    (tmp_path / "docs/notes.txt").write_text("A bilby.\r\n", "utf-16")
    assert invoke(["index", str(guide.parent)]) == 0 and "3 passages" in capsys.readouterr().out
    assert sources("quokkas") == ["docs/guide.md: Quokka tiles"] and sources("wombat") == []
    assert sources("numbat bilby") in (
        ["docs/api/page.html: Emu", "docs/notes.txt"],
        ["docs/notes.txt", "docs/api/page.html: Emu"],
    )
    guide.unlink()
    assert invoke(["index", str(guide.parent)]) == 0 and sources("quokka") == []
    assert invoke(["index", "--forget", str(guide.parent)]) == 0 and sources("bilby") == []
    assert invoke(["index", str(tmp_path / "missing")]) == Status.BAD_INPUT


def test_a_long_text_is_cut_into_short_passages_and_loses_nothing(tmp_path):
    text = "word " * 900 + "x" * 2500 + "\n\nend"
    passages = read_passages(write(tmp_path / "a.txt", text), "a.txt")
    assert max(len(passage.text) for passage in passages) <= LENGTH + 2
    assert "".join("".join(p.text for p in passages).split()) == "".join(text.split())


def test_embeddings_find_what_shares_no_word_and_words_outlive_the_server(tmp_path, capsys):
    def embed(request):
        return [
            [1.0, 0.1] if "quokka" in t or "marsupial" in t else [0.1, 1] for t in request["input"]
        ]

    def search(words):
        assert invoke(["index", "--search", words, "--base-url", server.url, "--json"]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    write(tmp_path / "docs/a.md", "# One\nAn emu.\n# Two\nA quokka.")
    with ScriptedServer(embeddings=[Failure(500), embed, embed]) as server:
        flags = ["--embedding-model", "scripted", "--base-url", server.url]
        assert invoke(["index", str(tmp_path / "docs"), *flags]) == 0
        assert search("marsupial")["passages"][0]["text"] == "A quokka."
        told = search("emu")
    assert told["passages"][0]["text"] == "An emu." and "401" in told["findings"][0]["message"]


def test_the_memory_puts_the_same_card_and_bottleneck_first():
    memory = Memory()
    for number, lesson in enumerate(
        [
            Lesson("H200", "memory", "softmax", "one pass", "kept", 1.5),
            Lesson("A100", "memory", "softmax", "two passes", "not-faster", 0.9),
            Lesson("H200", "compute", "conv2d", "Winograd", "wrong", None),
        ]
    ):
        memory.remember(str(number), lesson)
        memory.remember(str(number), lesson)  # as a resumed run does
    assert memory.recall("H200", {"memory"}, {"softmax"}) == [
        "softmax (memory-bound) on H200: one pass. Tried 1, failed 0, kept 1; at best 1.50x.",
        "softmax (memory-bound) on A100: two passes. Tried 1, failed 0, kept 0; at best 0.90x.",
    ]


def test_a_log_that_a_kill_cut_short_goes_on_from_its_last_whole_line(tmp_path):
    (tmp_path / "log.jsonl").write_bytes((STORED / "log.jsonl").read_bytes()[:-20])
    assert Transcript(tmp_path).end is None
    with closing(RunLog(tmp_path, resume=True, redact=str)) as log:
        assert log.once("plan", "1", pytest.fail)["tasks"]
        log.add("retry", {"message": "again"})
    assert Transcript(tmp_path).events[-1]["message"] == "again"


def test_a_log_of_format_1_opens_whole(capsys):
    assert invoke(["log", str(STORED), "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    verdicts = [attempt["verdict"] for attempt in told["attempts"]]
    assert verdicts == ["unbuilt", "wrong", "wrong", "kept", "refused"]
    assert (told["best"], told["stopped"], told["tokens"]) == ("4.1", "iterations", 1100)


def test_a_recorded_profile_is_quoted_with_its_figures_and_lines():
    log = Transcript(STORED)
    *_, recorded = (e["result"]["profile"] for e in log.of("job") if e["purpose"] == "profiling")
    profile = parse(Profile, recorded)
    texts = {"norm_own.cu": "\n".join(f"line {number}" for number in range(1, 30))}
    said = feedback.hotspots(profile, texts, 2)
    assert said.startswith("nsys: 64.3 µs a call") and "76% of samples at: line 14" in said
    assert "ncu: latency-bound: 8% of peak compute, 32% of peak memory" in said
    assert feedback.bottleneck(profile, ["normalize"]) == "latency"


def test_databases_of_format_1_open_whole(tmp_path):
    for name in ("memory.db", "documents.db"):
        shutil.copy(STORED / name, tmp_path)
    assert "at best 1.50x" in Memory(tmp_path / "memory.db").recall("H200", (), ["softmax"])[0]
    library = Library(tmp_path / "documents.db", lambda model, texts: [[0, 1]])
    assert sources("marsupial", library)[0] == "docs/a.md: Two"


def test_newer_and_damaged_stores_are_refused_and_left_alone(tmp_path):
    write(tmp_path / "log.jsonl", '{"event": "run", "format": 2}\n')
    with closing(sqlite3.connect(tmp_path / "newer.db")) as connection:
        connection.execute("PRAGMA user_version = 2")
    damaged = write(tmp_path / "damaged.db", "not a database " * 100)
    with pytest.raises(JobError, match="Upgrade"):
        Transcript(tmp_path)
    with pytest.raises(JobError, match="Upgrade"):
        Memory(tmp_path / "newer.db").recall("", (), ())
    passages, (problem,) = Library(damaged).search("softmax")
    assert passages and "damaged.db" in problem.message and "not a" in damaged.read_text()
