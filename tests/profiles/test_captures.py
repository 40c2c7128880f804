"""Reads real captures, recorded on an H200 from the programs beside them."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict

import pytest

from helpers import ROOT, edit, line_with
from stitch_agents.jobs import Profiling, parse
from stitch_agents.profiling.captures import read_capture
from stitch_agents.profiling.findings import findings_of
from stitch_profiles import database, marks
from stitch_profiles.lines import by_line, ranked
from stitch_profiles.records import Place, Profile, ProfileError


@pytest.fixture
def here(tmp_path):
    """The captures, in a folder other than the one that they were recorded in."""
    return shutil.copytree(ROOT / "tests/profiles/captures", tmp_path / "work space #1?")


def read(capture, **options):
    return read_capture([capture.parent], Profiling(capture=str(capture), **options))


def sql(capture, statement, *values):
    with closing(sqlite3.connect(capture)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def place(path, text):
    return Place(str(path), line_with(path, text))


def test_planted_faults_are_on_their_lines(here):
    profile = read(here / "planted.sqlite")
    found = {(each.code, Place(each.file, each.line)) for each in findings_of(profile) if each.file}
    for code, planted, files in (
        ("hotspot", "slow", ["planted.py"]),
        ("host-sync", "sync", ["planted.py"]),
        ("host-copy", "copy", ["planted.py"]),
        ("uncoalesced", "uncoalesced", ["planted.py", "planted.cu"]),
        ("bank-conflicts", "bank conflicts", ["planted.py", "planted.cu"]),
        ("spills", "spills", ["planted.py", "planted.cu"]),
    ):
        wanted = {(code, place(here / file, f"planted: {planted}")) for file in files}
        assert wanted <= found
        assert code == "hotspot" or {pair for pair in found if pair[0] == code} == wanted
    slowest = profile.runs[0].hotspots[0]
    assert (slowest.module, slowest.cause, slowest.count) == ("wide", "no-tensor-cores", 1)
    assert slowest.counters.bound == "compute"
    assert slowest.work.flops == 2 * 4096**3
    assert slowest.saving_ms == pytest.approx(slowest.ms - 2 * 4096**3 / (989.5e9 / 3))


@pytest.mark.parametrize("name", ["planted.sqlite", "gated_mlp.sqlite", "generate.sqlite"])
def test_all_time_is_accounted_for(here, name):
    profile = read(here / name)
    assert (profile.tool, profile.card.bandwidth) == ("nsys", 4800)
    assert parse(Profile, json.loads(json.dumps(asdict(profile)))) == profile
    for run in profile.runs:
        assert run.attributed == pytest.approx(1)
        assert sum(hotspot.share for hotspot in run.hotspots) == pytest.approx(1, abs=0.01)
        assert sum(row.total.share for row in ranked(run)) == pytest.approx(1, abs=0.02)
        assert all(each.action and 0 <= each.saving_ms <= each.ms for each in run.hotspots)


@pytest.mark.parametrize("label", ["original", "stitched"])
def test_kernel_time_is_that_of_the_measured_calls_alone(here, label):
    capture = here / "gated_mlp.sqlite"
    [(total, calls)] = sql(
        capture,
        f'SELECT sum(k."end" - k.start), count(DISTINCT r.start) FROM {database.KERNELS} k '
        f"JOIN {database.CALLS} c USING (correlationId) "
        f'JOIN {database.RANGES} r ON c.start BETWEEN r.start AND r."end" WHERE r.text = ?',
        f"stitch:call {label}",
    )
    run = read(capture).run(label)
    assert (run.calls, run.kernel_ms) == (calls, pytest.approx(total / calls / 1e6))


def test_kernels_in_a_graph_get_their_steps_and_cuda_lines(here):
    capture, cuda = here / "gated_mlp.sqlite", here / "gated_mlp_cuda.cu"
    assert sql(capture, "SELECT 1 FROM StringIds WHERE value LIKE 'cudaGraphLaunch%'")
    steps = {h.step: h for h in read(capture).run("stitched").hotspots if h.kind == "kernel"}
    assert {"mean", "gate", "up", "silu", "down"} <= steps.keys()
    assert steps["silu"].cuda == place(cuda, "void silu_mul_kernel")
    assert steps["up"].cuda == place(cuda, 'p.step("up"')
    assert (steps["up"].module, steps["up"].place) == (
        "up",
        place(here / "gated_mlp.py", "self.up("),
    )
    assert steps["up"].work.flops == 2 * 1024 * 256 * 704


def test_the_profilers_own_delay_is_taken_out_of_idle_time(here):
    capture = here / "gated_mlp.sqlite"
    sql(capture, f"DELETE FROM {database.RANGES} WHERE text LIKE '%unprofiled%'")
    slowed = read(capture).run("original")
    unprofiled = slowed.ms - slowed.idle_ms * 0.75
    note = marks.note("unprofiled", run="original", nanoseconds=unprofiled * 1e6)
    sql(capture, f"INSERT INTO {database.RANGES} VALUES (0, 0, 0, ?, NULL)", note)
    run = read(capture).run("original")
    assert (run.ms, run.recorded_ms) == pytest.approx((unprofiled, slowed.ms))
    assert run.kernel_ms == slowed.kernel_ms
    gaps = sum(hotspot.ms for hotspot in run.hotspots if hotspot.kind == "gap")
    assert gaps == pytest.approx(slowed.idle_ms / 4, rel=1e-3)
    assert run.timeline[-1].start_ms < 1.1 * run.ms


@pytest.mark.parametrize(
    ("name", "tool"), [("generate.sqlite", "nsys"), ("generate.json.gz", "cupti")]
)
def test_a_program_is_counted_from_its_second_turn(here, name, tool):
    profile, script = read(here / name), here / "generate.py"
    run, whole = profile.run("program"), read(here / name, keep_warm_up=True).run("program")
    found = {(each.kind, each.place): each for each in by_line(run.hotspots)}
    slow = found["kernel", place(script, "planted: slow")]
    assert (profile.tool, slow.module, slow.count) == (tool, "Decoder.head", 5)
    assert slow.ms > run.kernel_ms / 2
    assert found["sync", place(script, "planted: sync")].count == 5
    assert found["copy", place(script, "planted: copy")].count == 5
    assert ("sync", place(script, "planted: copy")) not in found
    assert run.warm_up_ms > 0 and run.kernel_ms + run.warm_up_ms == pytest.approx(whole.kernel_ms)


def test_a_capture_without_marks_is_placed_by_kernel_names_and_its_own_ranges(here):
    capture = here / "planted.sqlite"
    for old, new in (
        ("module wide", "projection, op_id = 7"),
        ("line planted.py:38", "/a/planted.py:38"),
    ):
        sql(capture, f"UPDATE {database.RANGES} SET text = ? WHERE text = ?", new, f"stitch:{old}")
    sql(capture, f"DELETE FROM {database.RANGES} WHERE text LIKE 'stitch:%'")
    profile = read(capture)
    run = profile.run("program")
    [(total,)] = sql(capture, f'SELECT sum("end" - start) FROM {database.KERNELS}')
    assert run.kernel_ms == pytest.approx(total / 1e6)
    assert place(here / "planted.cu", "void transpose_kernel") in {h.cuda for h in run.hotspots}
    assert "projection" in {hotspot.module for hotspot in run.hotspots}
    assert Place(str(here / "planted.py"), 38) in {hotspot.place for hotspot in run.hotspots}
    assert "H200" in profile.card.name and "no marks" in profile.notes[0]


@pytest.mark.parametrize(
    "table", sorted(database.COLUMNS.keys() - {database.KERNELS, database.ORDINALS})
)
def test_a_missing_table_costs_no_kernel_time(here, table):
    capture = here / "generate.sqlite"
    whole = read(capture, keep_warm_up=True).runs[0]
    sql(capture, f"DROP TABLE {table}")
    run = read(capture, keep_warm_up=True).runs[0]
    assert run.kernel_ms == pytest.approx(whole.kernel_ms)
    ties_to_lines = table in (database.CALLS, database.RANGES, database.STRINGS)
    assert run.attributed == pytest.approx(0 if ties_to_lines else 1)


@pytest.mark.parametrize(
    "table", sorted(database.COLUMNS.keys() - {database.KERNELS, database.ORDINALS})
)
def test_a_module_capture_without_a_table_still_has_kernels(here, table):
    sql(here / "planted.sqlite", f"DROP TABLE {table}")
    assert read(here / "planted.sqlite").runs[0].kernel_ms > 1


def test_range_names_may_be_ids(here):
    capture, ranges = here / "planted.sqlite", database.RANGES
    before = read(capture)
    sql(
        capture, f"INSERT INTO StringIds SELECT 1000000 + rowid, text FROM {ranges} WHERE text > ''"
    )
    sql(capture, f"UPDATE {ranges} SET textId = 1000000 + rowid, text = NULL WHERE text > ''")
    assert read(capture) == before


def test_a_launch_belongs_to_its_own_process(here):
    capture = here / "generate.sqlite"
    sql(capture, f"UPDATE {database.KERNELS} SET globalPid = globalPid + (1 << 24)")
    assert read(capture).runs[0].attributed == 0


def test_a_thread_without_ranges_works_for_the_main_one(here):
    capture = here / "generate.sqlite"
    sql(capture, f"UPDATE {database.CALLS} SET globalTid = globalTid + 5")
    assert read(capture).runs[0].attributed == pytest.approx(1)


@pytest.mark.parametrize("name", ["planted.sqlite", "generate.json.gz", "generate.json"])
@pytest.mark.parametrize("share", [0.001, 0.3, 0.9])
def test_a_truncated_capture_is_refused(here, name, share):
    (here / "generate.json").write_bytes(gzip.decompress((here / "generate.json.gz").read_bytes()))
    data = (here / name).read_bytes()
    (here / name).write_bytes(data[: max(int(len(data) * share), 20)])
    with pytest.raises(ProfileError, match=f"{name} is cut short or damaged"):
        read(here / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"hello", "not an .nsys-rep"),
        (b'{"a": 1}', "not a trace of torch.profiler"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, data, message):
    (tmp_path / "r.sqlite").write_bytes(data)
    with pytest.raises(ProfileError, match=message):
        read(tmp_path / "r.sqlite")


def test_a_capture_without_kernels_or_from_the_future_is_refused(here):
    sql(here / "planted.sqlite", f"DROP TABLE {database.KERNELS}")
    with pytest.raises(ProfileError, match="holds no CUDA kernels"):
        read(here / "planted.sqlite")
    note = marks.note("capture", format=marks.FORMAT + 1)
    sql(here / "generate.sqlite", f"INSERT INTO {database.RANGES} VALUES (0, 0, 0, ?, NULL)", note)
    with pytest.raises(ProfileError, match="Upgrade"):
        read(here / "generate.sqlite")


def test_a_saved_capture_holds_no_environment(here):
    capture, saved = here / "planted.sqlite", here / "shared.sqlite"
    sql(capture, "CREATE TABLE META_DATA_CAPTURE AS SELECT 'API_KEY=hunter2' AS value")
    sql(capture, "INSERT INTO StringIds VALUES (9999999, 'API_KEY=hunter2')")
    assert read(capture, save=str(saved)) == read(saved)
    assert b"hunter2" not in saved.read_bytes()


def test_an_edited_source_is_pointed_out_but_other_line_ends_are_not(here):
    def stale():
        return [note for note in read(here / "planted.sqlite").notes if "planted.py" in note]

    source = here / "planted.py"
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    assert not stale()
    edit(source, "SIZE = 4096", "\nSIZE = 4096")
    assert "has changed" in stale()[0]
    source.unlink()
    assert "not here" in stale()[0]
