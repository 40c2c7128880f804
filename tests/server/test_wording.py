import pytest

from stitch_agents.jobs import Result, Status, Timing
from stitch_server import wording


@pytest.mark.parametrize(("ms", "change"), [(1.04, "slower"), (0.5, "faster")])
def test_a_result_that_is_slower_than_eager_says_so(ms, change):
    result = Result(Status.CORRECT, device="cuda", timing=Timing(ms, 0, 1, 0, 1 / ms, change))
    for words in (wording.speed(result), wording.brief(result)):
        assert ("slower" in words) == (change == "slower")
