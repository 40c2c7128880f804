import pytest

from stitch_agents.jobs import EditedSteps
from stitch_server import wording

pytest.importorskip("pytest_lsp")

from editing import PASSED, editing, until


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (EditedSteps(("fc",), 12.1, 17.4), "fc passed a first trial: 12.1 µs, was 17.4"),
        (EditedSteps(("a", "b", "c"), 30), "a and 2 more passed a first trial: 30.0 µs in all"),
        (EditedSteps(("fc",)), "fc passed a first trial"),
    ],
)
def test_the_first_news_claims_no_verdict(steps, said):
    assert wording.edited(steps) == said


async def test_typing_gets_a_worker_ready_and_a_save_brings_the_edited_step_first(moved):
    cuda = moved.with_name("model_cuda.cu")

    def logged(words):
        return [each.message for each in editor.client.log_messages if words in each.message]

    async with editing(moved.parent, onSave="verify") as editor:
        editor.type(editor.open(cuda), "1e-05f", "1e-05f ")
        await editor.rest()
        assert not logged("Ready"), "no code runs before the user has invoked an action"
        editor.reload(cuda)
        await editor.execute("profile", moved, "Model", "absent.sqlite")

        editor.type(cuda, "1e-05f", "1e-05f * 1")
        await until(lambda: logged("Ready for a save"))
        await editor.state("unsaved edits")
        editor.save(cuda)
        await editor.state(PASSED)
        first, last = logged("Verify Model")
        assert "norm passed a first trial" in first and "Correct" in last
        *_, stages = editor.client.progress_reports.values()
        assert "Capturing the module" not in [getattr(stage, "message", None) for stage in stages]
        assert any(text.endswith("full check under way…") for text in editor.states)
