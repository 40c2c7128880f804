"""A job with its files, so that it can run on a machine that shares no disk with this one.

The files are unpacked at their own absolute paths below a scratch folder, which keeps every
relative path between them.
"""

import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from stitch_agents.jobs import Job, JobError, Result, Run, Status, Verify, parse
from stitch_agents.jobs.files import keep_copy
from stitch_agents.jobs.runners.base import Runner
from stitch_agents.jobs.runners.dependencies import closure, files_of
from stitch_agents.jobs.runners.relocation import moved_back, moved_job
from stitch_runtime.support import write_atomically

MAX_BYTES = 256 << 20

Parcel = tuple[str, dict[str, bytes]]
"""The JSON of a job or of its result, and files by absolute path."""


def pack(job: Job) -> Parcel:
    sizes = {path: path.stat().st_size for path in files_of(job)}
    if sum(sizes.values()) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        message = (
            f"This job's files exceed {MAX_BYTES >> 20} MB, and {largest} is the largest. "
            "Name it by an absolute path that the cluster's machines have."
        )
        raise JobError.of(Status.BAD_INPUT, "too-large", message, job.target.file)
    return json.dumps(asdict(job)), {str(path): path.read_bytes() for path in sizes}


def carry_out(parcel: Parcel, runner: Runner) -> Parcel:
    """On the other machine. Gives the result, and the files that the job wrote."""
    text, files = parcel
    with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
        root = str(Path(scratch).resolve())
        job = moved_job(parse(Job, json.loads(text)), root.__add__)
        if isinstance(job.request, Verify):  # no later job will have this folder
            job = replace(job, request=replace(job.request, keep_seconds=0))
        Path(job.folder).mkdir(parents=True, exist_ok=True)
        write_atomically({Path(root + name): data for name, data in files.items()})
        result = runner.run(job)
        made = closure(Path(name) for name in (result.files or {}).values())
        now = {str(p).removeprefix(root): p.read_bytes() for p in made if p.is_relative_to(root)}
        written = {name: data for name, data in now.items() if data != files.get(name)}
        return json.dumps(moved_back(result, Path(root), Path("/")).to_json()), written


def unpack(job: Job, sent: Parcel, answer: Parcel) -> Result:
    """Back here. Only the job's own output folder is written to, and no newer edit is lost."""
    folder, request = Path(job.out or job.target.path.parent), job.request
    files = {Path(name): data for name, data in answer[1].items() if ".." not in Path(name).parts}
    files = {path: data for path, data in files.items() if path.is_relative_to(folder)}
    try:
        for path in [path for path in files if path.exists()]:
            if str(path) not in sent[1] and isinstance(
                request, Run
            ):  # another generated module's support code
                del files[path]
            elif path.read_bytes() != sent[1].get(str(path), path.read_bytes()):
                message = f"{path.name} changed while the job ran, so nothing was written."
                raise JobError.of(Status.UNDECIDED, "changed-meanwhile", message, path)
            elif isinstance(request, Run) and request.force:
                keep_copy(path)
        write_atomically(files)
    except OSError as error:
        message = f"The job's files cannot be written to {folder}: {error.strerror}."
        raise JobError.of(Status.BAD_INPUT, "cannot-write", message, job.target.file) from error
    return parse(Result, json.loads(answer[0]))
