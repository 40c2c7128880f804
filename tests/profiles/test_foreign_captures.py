"""Captures as other machines and other versions write them, made from our own recordings."""

import csv
import gzip
import json
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace

import pytest

from helpers import ROOT, line_with, write
from stitch_agents.jobs import Profiling, parse
from stitch_agents.profiling import captures
from stitch_agents.profiling.findings import findings_of
from stitch_profiles import database, page
from stitch_profiles.records import Profile, ProfileError
from stitch_server.cli import invoke

TIMED = (database.KERNELS, database.COPIES, database.FILLS, database.CALLS, database.RANGES)
PEAK = ".avg.pct_of_peak_sustained_elapsed"


@pytest.fixture
def here(tmp_path):
    return shutil.copytree(ROOT / "tests/profiles/captures", tmp_path / "work")


def read(capture, **options):
    return captures.read_capture([capture.parent], Profiling(capture=str(capture), **options))


def sql(capture, script):
    with closing(sqlite3.connect(capture)) as connection:
        connection.executescript(script)


def add_process(capture, device):
    """Another process does the same at the same time. Returns its id."""
    with closing(sqlite3.connect(capture)) as connection, connection:
        for table in TIMED:
            moved = {name: f"{name} + (1 << 24)" for name in ("globalPid", "globalTid")}
            moved["deviceId"] = str(device)
            present = (row[1] for row in connection.execute(f"PRAGMA table_info({table})"))
            columns = ", ".join(moved.get(c, f'"{c}"') for c in present)
            connection.execute(f"INSERT INTO {table} SELECT {columns} FROM {table}")
        [(last,)] = connection.execute(f"SELECT max(globalPid) FROM {database.KERNELS}")
    return last >> 24 & 0xFFFFFF


@pytest.mark.parametrize("sees_only_its_own", [False, True])
def test_each_gpu_has_its_own_run(here, capfd, sees_only_its_own):
    capture, saved = here / "generate.sqlite", here / "saved.sqlite"
    [alone] = read(capture, keep_warm_up=True).runs
    process = add_process(capture, 0 if sees_only_its_own else 3)
    if sees_only_its_own:
        row = f"SELECT 3 AS gpuId, 0 AS cudaId, {process} AS pid"
        sql(capture, f"CREATE TABLE {database.ORDINALS} AS {row}")
    profile = read(capture, keep_warm_up=True, save=str(saved))
    assert profile.runs == (replace(alone, device=0), replace(alone, device=3))
    assert read(saved, keep_warm_up=True) == profile
    assert any(found.message.startswith("Program on GPU 3: ") for found in findings_of(profile))
    assert invoke(["profile", "--from", str(capture)]) == 0
    for text in (capfd.readouterr().out, page.render(profile)):
        assert "Program on GPU 0" in text and "Program on GPU 3" in text


def test_kernels_side_by_side_on_one_gpu_share_one_whole(here):
    add_process(capture := here / "planted.sqlite", 0)
    profile = read(capture)
    [run] = profile.runs
    assert sum(hotspot.ms for hotspot in run.hotspots) > 1.05 * run.ms
    assert sum(hotspot.share for hotspot in run.hotspots) == pytest.approx(1)
    assert any("side by side" in note for note in profile.notes)


def test_a_profile_that_was_stored_without_devices_opens(here):
    profile = read(here / "planted.sqlite")
    stored = json.loads(json.dumps(asdict(profile)))
    del stored["runs"][0]["device"]
    assert parse(Profile, stored) == profile


def test_tables_may_have_a_version(here):
    plain = read(capture := here / "planted.sqlite")
    for table in TIMED:
        older = f"CREATE TABLE {table}_V9 AS SELECT * FROM {table} WHERE 0"
        sql(capture, f"{older}; ALTER TABLE {table} RENAME TO {table}_V10")
    assert read(capture) == plain


def test_a_trace_of_an_older_torch(here):
    trace = json.loads(gzip.decompress((here / "generate.json.gz").read_bytes()))
    older = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "gpu_memset": "Memset"}
    older |= {"cuda_runtime": "Runtime", "cuda_driver": "Runtime", "user_annotation": "Operator"}
    for event in (event for event in trace["traceEvents"] if event.get("cat") in older):
        event["cat"], event["tid"] = older[event["cat"]], str(event["tid"])
        event.get("args", {}).pop("device", None)
    assert read(write(here / "old.json", json.dumps(trace))) == read(here / "generate.json.gz")


def test_the_steps_of_a_profilers_schedule_add_up(tmp_path):
    events = []
    for step in range(3):
        event = {"ph": "X", "ts": 100 * step, "dur": 10, "args": {"correlation": step}}
        events += [
            event | {"cat": "Operator", "name": f"ProfilerStep#{step}", "dur": 50},
            event | {"cat": "Operator", "name": "aten::mm"},
            event | {"cat": "Runtime", "name": "cudaLaunchKernel"},
            event | {"cat": "Kernel", "name": "sgemm"},
        ]
    [run] = read(write(tmp_path / "t.json", json.dumps({"traceEvents": events}))).runs
    assert [(h.module, h.count) for h in run.hotspots if h.kernels] == [("ProfilerStep", 3)]


@pytest.mark.parametrize(("stream", "us"), [(7, 10), (8, 30)])
def test_a_kernel_that_starts_early_is_not_charged_for_its_wait(tmp_path, stream, us):
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "ts": start, "dur": 30, "args": {"stream": on}}
        for name, start, on in (("first", 0, 7), ("second", 10, stream))
    ]
    [run] = read(write(tmp_path / "t.json", json.dumps({"traceEvents": events}))).runs
    times = {h.kernels[0].name: round(h.ms * 1000) for h in run.hotspots if h.kernels}
    assert times == {"first": 30, "second": us}


def figures(profile):
    return [(h.kernels[0].name, h.ms, h.count, h.cuda, h.cause) for h in profile.runs[0].hotspots]


def test_ncus_raw_page_is_read_by_itself(here):
    profile, cuda = read(here / "planted.raw.csv"), here / "planted.cu"
    found = {(each.code, each.file, each.line) for each in findings_of(profile)}
    for code, kernel in (
        ("uncoalesced", "transpose"),
        ("bank-conflicts", "mix"),
        ("spills", "pick"),
    ):
        assert (code, str(cuda), line_with(cuda, f"void {kernel}_kernel")) in found
    [run] = profile.runs
    [transpose] = (h for h in run.hotspots if h.kernels[0].name.startswith("transpose"))
    assert (profile.tool, transpose.ms) == ("ncu", 0.123616)
    assert sum(hotspot.share for hotspot in run.hotspots) == pytest.approx(1)
    assert "idle" not in re.sub("<style.*</style>", "", page.render(profile), flags=re.S)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: f'{{"step": 1}}\nPrompt: "Once upon\n==PROF== Connected\n{text}',
        lambda text: f'\r 50%|##, "it/s{text}',
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: re.sub(r'"\d[\d,.]*"', lambda n: n[0].translate({44: ".", 46: ","}), text),
        lambda text: re.sub(
            r'"\d[\d,.]*"', lambda n: n[0].translate({44: "\u202f", 46: ","}), text
        ),
    ],
    ids=["unclosed quote", "progress bar", "Windows", "German", "French"],
)
def test_a_jobs_log_gives_what_the_clean_page_gives(here, change):
    raw = here / "planted.raw.csv"
    (here / "job.csv").write_bytes(change(raw.read_text()).encode())
    assert read(here / "job.csv") == read(raw)


@pytest.mark.parametrize("is_summary", [False, True])
def test_ncus_details_page_and_its_summary(here, is_summary):
    launch = ["7", "mix_kernel(const float *, float *)", "0"]
    metrics = [
        ["Memory Throughput", "%", "66.01"],
        ["Duration", "usecond", "1,113.98"],
        [f"Compute (SM) Throughput (sm__throughput{PEAK})", "%", "20.5"],
        ["Memory Throughput", "Gbyte/s", "535.22"],
    ]
    excess = "resulting in a total of 310 excessive wavefronts (94% of the total 330 wavefronts)."
    named = ["Process ID", "Kernel Name", "Device", "Metric Name", "Metric Unit"]
    if is_summary:
        rows = [[*named, "Average", "Invocations"], *([*launch, *m, "2"] for m in metrics)]
    else:
        rows = [["ID", *named, "Metric Value", "Rule Description"]]
        rows += [[n, *launch, *m] for n in "01" for m in (*metrics, ["", "", "", excess])]
    with (here / "details.csv").open("w") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    [hotspot] = read(here / "details.csv").runs[0].hotspots
    assert (hotspot.ms, hotspot.count) == (pytest.approx(2 * 1.11398), 2)
    assert (hotspot.counters.memory, hotspot.counters.compute) == pytest.approx((0.6601, 0.205))
    assert hotspot.counters.bank_conflicts == (0 if is_summary else 310 / 330)


def test_a_report_is_exported_in_the_c_locale_and_gets_its_hottest_lines(here, monkeypatch):
    """The scripted ncu hands over the pages that the real one exported."""
    script = f"""\
        #!/bin/sh
        [ "$LC_ALL" = C ] || exit 1
        case "$*" in
          *"--page raw"*) cat {here}/planted.raw.csv;;
          *--launch-skip=0*) cat {here}/planted.transpose.csv;;
        esac
        """
    (tool := write(here / "ncu", script)).chmod(0o755)
    monkeypatch.setattr(captures, "find_tool", lambda _: tool)
    monkeypatch.setenv("LC_ALL", "de_DE.UTF-8")
    profile, cuda = read(write(here / "run.ncu-rep", "NVR"), kernels=9), here / "planted.cu"
    assert figures(profile) == figures(read(here / "planted.raw.csv"))
    [fault] = (each for each in findings_of(profile) if each.code == "uncoalesced" and each.file)
    assert (fault.file, fault.line) == (str(cuda), line_with(cuda, "planted: uncoalesced"))


@pytest.mark.parametrize(
    ("name", "export"), [("r.nsys-rep", "nsys export --type sqlite"), ("r.ncu-rep", "--page raw")]
)
def test_a_report_needs_its_own_profiler(tmp_path, monkeypatch, name, export):
    report = write(tmp_path / name, "NVIDIA")
    monkeypatch.setattr(captures, "find_tool", lambda _: None)
    with pytest.raises(ProfileError, match=export):
        read(report)
    (failing := write(tmp_path / "tool", "#!/bin/sh\nexit 1\n")).chmod(0o755)
    monkeypatch.setattr(captures, "find_tool", lambda _: failing)
    with pytest.raises(ProfileError, match="cut short, or from a newer"):
        read(report)


def test_what_has_no_times_is_refused(here):
    with pytest.raises(ProfileError, match="export `raw` or `details`"):
        read(here / "planted.mix.csv")
    raw = (here / "planted.raw.csv").read_text()
    with pytest.raises(ProfileError, match="SpeedOfLight"):
        read(write(here / "a.csv", raw.replace("gpu__time_duration", "gpu__other")))
    with pytest.raises(ProfileError, match="--save keeps a timeline"):
        read(here / "planted.raw.csv", save=str(here / "a.sqlite"))
