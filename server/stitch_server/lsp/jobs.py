"""The job for a unit: whose example inputs it takes, and what it was stitched for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stitch_agents.jobs import Build, Job, Profiling, Request, Run, Serving, Target
from stitch_agents.jobs.settings import read_settings
from stitch_server.lsp.documents import saved_text
from stitch_server.lsp.session import Session
from stitch_server.lsp.syntax.project import Project
from stitch_server.lsp.units import Unit


def example_owner(unit: Unit, roots: Sequence[Path]) -> Target | None:
    """The class whose saved example inputs serve: the unit's own, or a parent's.

    None if there are none. Raises `JobError` for a bad setting.
    """
    target, project = unit.target, Project(saved_text, roots)
    own, inputs = project.outline(target.path), read_settings(target).inputs
    if unit.parent or unit.declared or target.name not in own.classes:
        return unit.parent or target
    main = project.main_class(target.path)
    if main is None or main.name == target.name or unit.record:
        return target if inputs or own.defines("get_inputs") else None
    parent = Target(target.file, main.name)
    parents = read_settings(parent).inputs
    if inputs not in (None, parents):
        return target
    has_inputs = parents or own.defines("get_inputs")
    if has_inputs and project.contains(target.path, main, target.name):
        return parent
    is_variant = (target.path, main) in project.lineage(target.path, own.classes[target.name])
    return target if inputs or (has_inputs and is_variant) else None


def make_job(session: Session, request: Request, unit: Unit) -> Job:
    """Raises `JobError` for a bad setting."""
    folder, record = str(session.workspace_of(unit.target.path)), unit.record
    if unit.is_lone_cuda:
        return Job(request, unit.target, folder)
    owner = example_owner(unit, session.roots()) or unit.target
    settings = replace(read_settings(owner), pairs=[unit.declared] if unit.declared else [])
    job = Job(request, owner, folder, settings)
    if unit.declared or isinstance(request, Build):
        job = replace(job, candidate=unit.candidate)
    if unit.wrapper:
        job = replace(job, out=str(unit.wrapper.parent))
    if owner != unit.target and not isinstance(request, Profiling):
        pattern = record.part_of[2] if record and record.part_of else unit.name
        job = replace(job, serving=Serving(submodule=pattern))
    if record and isinstance(request, Run):
        _, autocast = record.served.get("autocast", (None, None))
        serving = Serving(bool(record.served.get("training")), autocast, job.serving.submodule)
        axes = [f"{name}:{axis}" for name, axis in record.open_axes()]
        settings = replace(settings, dynamic=settings.dynamic or axes)
        job = replace(job, settings=settings, serving=serving)
    return job
