"""Which profilers are used, and what is said when one fails. The profilers here are scripted: they
hand over real recordings, or print what the real ones print."""

import gzip
import shutil
import subprocess

import pytest

from helpers import ROOT, write
from stitch_agents.jobs import Profiling, nvidia_tools
from stitch_agents.profiling import session
from stitch_profiles.reading import Reading
from stitch_profiles.records import ProfileError
from stitch_profiles.sources import Workspace

CAPTURES = ROOT / "tests/profiles/captures"
DENIED = "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access NVIDIA GPU"


@pytest.fixture
def profile_with(tmp_path, monkeypatch):
    def run(installed, nsys_works=True, may_connect=True, **options):
        monkeypatch.setattr(
            session, "find_tool", lambda n: tmp_path / n if n in installed else None
        )

        def launch(under, request):
            if request["tool"] == "cupti":
                trace = gzip.decompress((CAPTURES / "generate.json.gz").read_bytes())
                (tmp_path / "cupti-1.json").write_bytes(trace)
            elif request["tool"] == "nsys" and nsys_works:
                shutil.copy(CAPTURES / "generate.sqlite", tmp_path / "nsys.sqlite")
            return DENIED if request["tool"] == "ncu" else "Importer error status: unknown."

        asked = Profiling(**options)
        parts = (launch, [CAPTURES], tmp_path, asked, lambda _: None, [])
        return session.Session(*parts, may_connect=may_connect).profile()

    return run


@pytest.mark.parametrize(
    ("installed", "nsys_works", "tool", "said"),
    [
        ({"nsys", "ncu"}, True, "nsys", "NVreg_RestrictProfilingToAdminUsers"),
        ({"nsys"}, True, "nsys", "ncu was not found"),
        ({"ncu"}, True, "cupti", "nsys was not found"),
        ({"nsys"}, False, "cupti", "Importer error"),
    ],
)
def test_what_works_is_kept_and_the_rest_explained(profile_with, installed, nsys_works, tool, said):
    profile = profile_with(installed, nsys_works)
    assert (profile.tool, profile.runs[0].attributed) == (tool, pytest.approx(1))
    assert any(said in note for note in profile.notes)


def test_no_profiler_is_started_where_it_could_not_reach_its_process(profile_with):
    profile = profile_with({"nsys", "ncu"}, may_connect=False)
    said = " ".join(profile.notes)
    assert profile.tool == "cupti" and "Landlock" in said and "NVreg" not in said


@pytest.mark.parametrize(("changed", "examined"), [((), "gate"), (("down",), "down")])
def test_a_changed_step_is_examined_before_a_longer_one(changed, examined):
    reading = Reading(CAPTURES / "gated_mlp.sqlite", Workspace([CAPTURES]), "It", False, None)
    assert reading.dominant(1, changed)[-1].site.step == examined


def test_a_tool_that_was_asked_for_is_not_replaced(profile_with):
    with pytest.raises(ProfileError, match="nsys was not found"):
        profile_with(set(), tool="nsys")


def test_a_capture_that_cannot_be_saved_is_still_shown(profile_with, tmp_path):
    profile = profile_with({"nsys"}, kernels=0, save=str(tmp_path / "gone" / "r.sqlite"))
    assert profile.runs[0].kernel_ms and "not saved" in profile.notes[0]


def test_the_nsys_inside_nsight_compute_is_found_and_its_missing_library_named(
    tmp_path, monkeypatch
):
    home = tmp_path / "nsight-compute-2025"
    nsys = home / nvidia_tools._BUNDLED
    for program in (home / "ncu", nsys):
        write(program, "#!/bin/sh\n").chmod(0o755)
    importer, library = home / "host/desktop/QdstrmImporter", tmp_path / "libdw.so.999"
    importer.parent.mkdir()
    source = write(tmp_path / "main.c", "int main(void) { return 0; }")
    subprocess.run(
        ["cc", "-shared", f"-Wl,-soname,{library.name}", source, "-o", library], check=True
    )
    subprocess.run(["cc", source, "-Wl,--no-as-needed", library, "-o", importer], check=True)
    assert "libdw.so.999. Run: sudo apt-get install libdw1" in nvidia_tools.missing_library(nsys)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert nvidia_tools.missing_library(nsys) is None

    monkeypatch.setenv("PATH", str(home))
    monkeypatch.setattr(nvidia_tools, "_INSTALLS", ())
    monkeypatch.setattr(nvidia_tools, "toolkit_folders", list)
    assert nvidia_tools.find_tool("nsys") == nsys
