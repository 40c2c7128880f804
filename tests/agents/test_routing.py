"""Verdicts on routers, whose choices PyTorch may give in any order."""

from helpers import job, module_source, write

GROUPED = (
    "scores = self.fc(x).sigmoid(); "
    "groups = scores.view(-1, 4, 8).topk(2).values.sum(-1); "
    "chosen = scores.topk(5, sorted=False).indices; "
    "return scores.gather(1, chosen).sum(1, keepdim=True) * groups, x.topk(20).values"
)


def test_an_unsorted_router_is_correct_beside_a_top_k_in_pytorch(pool, tmp_path):
    result = job(pool, "run", write(tmp_path / "model.py", module_source(GROUPED)))
    assert result.correct, result.findings
    assert (tmp_path / "model_cuda.py").read_text().count("aten.topk") == 1
