"""Files as people save and name them give the result of a clean one, and their names stay text."""

import shutil
import textwrap

import pytest
import torch

from helpers import SMALL_MODEL, assert_matches, codes, job, write
from stitch_runtime.importing import import_file
from stitch_runtime.record import read_record

CLEAN = SMALL_MODEL.lstrip()
SCRIPT = "print('{\"correct\": false}')\nif __name__ == '__main__':\n    raise SystemExit('ran')\n"
LATIN = "# coding: latin-1\n" + CLEAN.replace("nn\n\n", "nn  # größe\n", 1)
SAVED = {
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "tabs and a form feed": CLEAN.replace("    ", "\t").replace("\nclass", "\f\nclass").encode(),
    "Latin-1": LATIN.encode("latin-1"),
    "a script": (CLEAN + SCRIPT).encode(),
    "inputs by name": CLEAN.replace("[torch.rand(4, 16)]", "{'x': torch.rand(4, 16)}").encode(),
    "a very long sum": (f"{CLEAN}ONE = {'0 + ' * 800}1\n").encode(),
}


def program(folder):
    return (folder / "model_cuda.cu").read_text()


@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_file_is_saved_changes_nothing(pool, small_project, tmp_path, way):
    (source := tmp_path / "model.py").write_bytes(SAVED[way])
    result = job(pool, "run", source)
    assert (result.correct, codes(result)) == (True, [])
    assert program(tmp_path) == program(small_project)


def test_a_pair_survives_a_checkout_that_changes_line_ends(pool, moved):
    for path in moved.parent.glob("model*.py"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    result = job(pool, "verify", moved)
    assert (result.correct, codes(result)) == (True, [])


def test_a_linked_source_gets_its_pair_beside_the_link(pool, tmp_path):
    real = write(tmp_path / "shared" / "model.py", SMALL_MODEL)
    (project := tmp_path / "project").mkdir()
    (project / "model.py").symlink_to(real)
    assert job(pool, "run", project / "model.py").correct
    assert list(real.parent.iterdir()) == [real]
    record = read_record(project / "model_cuda.py")
    assert record.original == ("model.py", "Model") and [*record.sources] == ["model.py"]
    deeper = shutil.copytree(project, tmp_path / "far" / "away", symlinks=True)
    assert record.changed_sources(deeper) == []


def test_relative_imports_need_no_init_file(pool, tmp_path):
    write(tmp_path / "nets" / "sizes.py", "WIDTH = 16\n")
    text = CLEAN.replace("nn\n\n", "nn\nfrom .sizes import WIDTH\n", 1).replace("16", "WIDTH")
    assert job(pool, "run", write(tmp_path / "nets" / "model.py", text)).correct
    assert not (tmp_path / "nets" / "__pycache__").exists()


ODD = r"""
    # coding: latin-1
    import torch
    from torch import nn

    CLÉ = 'a b"\\\n*/ é??/'


    class Modèle(nn.Module):
        def __init__(self):
            super().__init__()
            self.größe = nn.ParameterDict({CLÉ: torch.randn(16)})

        def forward(self, données):
            return torch.tanh(données * self.größe[CLÉ])  # ''' */ ??/ \

    def get_inputs():
        return [torch.randn(4, 16)]
"""


def test_names_stay_text_in_cuda_python_and_commands(pool, tmp_path, strict):
    folder = tmp_path / "mes modèles, $(touch ran) `touch ran`"
    folder.mkdir()
    source = folder / "9_Res \"Net\" 'é'.v2.py"
    source.write_text(textwrap.dedent(ODD).lstrip(), "latin-1")
    result = job(pool, "run", source, kernelbench=True, training=True)
    assert (result.correct, result.coverage, codes(result)) == (True, 1, [])
    assert not list(tmp_path.rglob("ran"))

    alone = shutil.move(result.files["kernelbench"], tmp_path / "alone.py")
    original, exported = import_file(source).Modèle(), import_file(alone).ModelNew()
    exported.load_state_dict(original.state_dict())
    x = torch.randn(3, 16)
    assert_matches(exported(x), original(x))
