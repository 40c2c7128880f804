"""A training's curves, as an SVG."""

from pathlib import Path
from typing import Any

from jinja2 import Template

from stitch_agents.training.folder import Folder, Stage
from stitch_runtime.support import write_atomically

WIDTH, HEIGHT = 240, 130
_CURVES: tuple[tuple[Stage, str, str], ...] = (
    ("sft", "loss", "Warm start: loss"),
    ("grpo", "reward", "GRPO: mean reward"),
    ("grpo", "pass_rate", "GRPO: pass rate"),
    ("grpo", "cheating_rate", "GRPO: cheating rate"),
)


def _panel(title: str, values: dict[int, float], is_rate: bool) -> dict[str, Any]:
    top, last = 1 if is_rate else max(values.values()) or 1, max(values)
    points = [
        (round(WIDTH * step / last, 1), round(HEIGHT * (1 - value / top), 1))
        for step, value in values.items()
    ]
    label = f"{top:.0%}" if is_rate else f"{top:.3g}"
    return {"title": title, "top": label, "last": last, "points": points}


def draw_curves(folder: Folder) -> None:
    panels = [
        _panel(title, values, name.endswith("_rate"))
        for stage, name, title in _CURVES
        if (values := {m["step"]: m[name] for m in folder.metrics(stage) if name in m})
    ]
    text = (Path(__file__).with_name("templates") / "curves.svg.jinja").read_text("utf-8")
    template: Template = Template(text, autoescape=True, trim_blocks=True)
    drawn = template.render(panels=panels, width=WIDTH, height=HEIGHT)
    write_atomically({folder.path / "curves.svg": drawn.encode()})
