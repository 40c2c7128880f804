"""What to tell the user of an exception that ended a job."""

from stitch_agents.jobs import Job, JobError, Status
from stitch_agents.models.under_test import is_out_of_memory, locate, summarise


def as_job_error(error: BaseException, job: Job) -> JobError:
    if isinstance(error, JobError):
        return error
    summary = str(error).strip().partition("\n")[0]
    if is_out_of_memory(error):
        message = f"There is not enough memory to check this module: {summary}"
        return JobError.of(Status.UNDECIDED, "out-of-memory", message, job.target.file)
    if not isinstance(error, Exception):  # an exit or an interrupt: only the user's code raises one
        message = f"The module's code tried to end the program: {summarise(error)}"
        where = locate(error) or (job.target.file, 1)
        return JobError.of(Status.BAD_INPUT, "bad-module", message, *where)
    return JobError.unforeseen(error, job.target.file)
