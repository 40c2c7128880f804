"""Reads real pages that Nsight Compute exported for captures/planted.cu."""

import csv
import io

import pytest

from helpers import ROOT, line_with
from stitch_profiles import ncu, ncu_csv
from stitch_profiles.records import Place

CAPTURES = ROOT / "tests/profiles/captures"
RAW = (CAPTURES / "planted.raw.csv").read_text()


def locate(file, line, _):
    return Place(file, line) if file == "/workspace/planted.cu" else None


def counters(kernel, raw=RAW, change=lambda text: text):
    launch = next(x for x in ncu_csv.read_launches(raw) if x.kernel.startswith(kernel))
    return ncu.counters_of(launch, change((CAPTURES / f"planted.{kernel}.csv").read_text()), locate)


def worst(found, figure):
    return max(found.lines, key=lambda line: getattr(line, figure)).place.line


def planted(fault):
    return line_with(CAPTURES / "planted.cu", f"planted: {fault}")


def rewritten(change):
    out = io.StringIO()
    csv.writer(out).writerows(map(change, csv.reader(io.StringIO(RAW))))
    return out.getvalue()


def test_uncoalesced_access():
    found = counters("transpose")
    # Each warp's load takes 32 sectors in place of 4, and its store takes 4.
    assert found.uncoalesced == pytest.approx(28 / 36)
    assert (found.bound, found.bank_conflicts, found.spills) == ("memory", 0, 0)
    assert worst(found, "uncoalesced") == planted("uncoalesced")
    assert 0.9 < sum(line.share for line in found.lines) <= 1 + 1e-9
    assert 0 < found.occupancy <= 1


def test_bank_conflicts():
    found = counters("mix")
    assert (found.bank_conflicts, found.uncoalesced) == (pytest.approx(31 / 33), 0)
    assert worst(found, "bank_conflicts") == planted("bank conflicts")


def test_local_memory():
    found = counters("pick")
    assert found.spills == sum(line.spills for line in found.lines) > 0
    assert worst(found, "spills") == planted("spills")


def test_a_launch_is_found_by_site_and_name():
    launches = ncu_csv.read_launches(RAW)
    mix = next(launch for launch in launches if launch.kernel.startswith("mix"))
    assert ncu.counterpart(launches, "stitch_site_3", "mix_kernel(float const*, float*)") == mix
    assert ncu.counterpart(launches, "stitch_site_3", "transpose_kernel(float const*)") is None


def test_prints_and_thousands_separators_change_nothing():
    def separated(row):
        return [f"{int(cell):,}" if cell.isdecimal() else cell for cell in row]

    assert counters("mix", "==PROF== Connected\nloss, 1.5\n" + rewritten(separated)) == counters(
        "mix"
    )


def test_a_source_file_with_windows_line_ends_keeps_its_lines():
    assert counters("mix", change=lambda text: text.replace(';","', ';\r","')) == counters("mix")


def test_missing_columns_leave_figures_unknown():
    header = next(csv.reader(io.StringIO(RAW)))
    kept = [i for i, name in enumerate(header) if not name.startswith(("memory_", "sm__warps"))]
    found = counters("transpose", rewritten(lambda row: [row[i] for i in kept]))
    assert (found.bound, found.occupancy, found.uncoalesced) == ("memory", None, 0)


def test_truncated_pages_keep_their_whole_rows():
    assert ncu_csv.read_launches(RAW[:-200]) == ncu_csv.read_launches(RAW)[:-1]
    assert ncu_csv.read_launches(RAW[:100]) == []
    cut = counters("transpose", change=lambda text: text[:300])
    assert (cut.lines, cut.uncoalesced) == ((), counters("transpose").uncoalesced)
