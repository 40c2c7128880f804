"""The tools. Their docstrings are what the agent reads."""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from stitch_agents.jobs import JobError, Precision, Serving, Verify
from stitch_agents.jobs.runners import open_runner
from stitch_agents.llm.retrieval.library import Library
from stitch_server.commands.common import make_job
from stitch_server.mcp.session import Session

INSTRUCTIONS = """\
Stitch turns a PyTorch module into verified CUDA, which you can make faster. Call stitch, \
list_steps, read_steps and try_edit, and keep each edit that is faster. Change the CUDA only \
through try_edit: it checks an edit against PyTorch, and races it with the best program so far."""

Steps = Annotated[list[str], Field(description="Step ids or kernel names. Name several to fuse.")]
Base = Annotated[
    str | None, Field(description="A correct edit to go on from, such as e2. By default the best.")
]
Request = Context[Any, Any]


def make_server(session: Session) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer(
        "stitch", instructions=INSTRUCTIONS, version=metadata.version("stitch-ls")
    )
    tool = server.tool(structured_output=False)
    reading = server.tool(structured_output=False, annotations=ToolAnnotations(read_only_hint=True))

    async def do(request: Request, work: Callable[[], str]) -> str:
        stages = itertools.count(1)
        try:
            return await session.do(
                work, lambda stage: request.report_progress(next(stages), message=stage)
            )
        except (JobError, OSError) as error:
            raise ToolError(str(error)) from error

    @tool
    async def stitch(
        request: Request,
        target: Annotated[str, Field(description="FILE or FILE:Class: the PyTorch module.")],
        candidate: Annotated[
            str | None, Field(description="FILE[:Class] with the user's own CUDA, to work on that.")
        ] = None,
        inputs: Annotated[
            str | None, Field(description="FILE:FUNCTION that returns (module, args[, kwargs]).")
        ] = None,
        submodule: Annotated[str | None, Field(description="A path pattern or a class.")] = None,
        precision: Precision | None = None,
        regenerate: Annotated[
            bool,
            Field(description="After the Python changed. It loses no edit of the CUDA."),
        ] = False,
    ) -> str:
        """Open a module for the other tools. Its CUDA is generated if there is none, and is
        verified and timed."""

        def work() -> str:
            job = make_job(Verify(), target, inputs, candidate=candidate)
            job = replace(job, precision=precision, serving=Serving(submodule=submodule))
            return session.open(job, regenerate and candidate is None)

        return await do(request, work)

    @tool
    async def list_steps(
        request: Request, count: Annotated[int, Field(ge=1)] = 20, base: Base = None
    ) -> str:
        """The program's steps, dearest first, with their time, their floor and their bottleneck."""
        return await do(request, lambda: session.bench.steps(count, base))

    @reading
    async def read_steps(request: Request, steps: Steps, base: Base = None) -> str:
        """These steps' operators and code, and the rules for an edit of them."""
        return await do(request, lambda: session.bench.read(steps, base))

    @tool
    async def try_edit(
        request: Request,
        steps: Steps,
        code: Annotated[str, Field(description="CUDA definitions, as read_steps explains.")],
        title: Annotated[str, Field(description="The idea in a few words, for the log.")] = "Edit",
        base: Base = None,
    ) -> str:
        """Build an edit of these steps in a copy, verify it, and race it with the best program.
        Gives its id, its verdict, and its speed-up with a 99% interval."""
        return await do(request, lambda: session.bench.try_edit(steps, code, title, base))

    @tool
    async def keep(request: Request, edit: str) -> str:
        """Write an edit whose verdict was `faster` to the user's files, if it wins once more."""
        return await do(request, lambda: session.bench.keep(edit))

    @tool
    async def undo(request: Request) -> str:
        """Take the last kept edit out of the user's files."""
        return await do(request, lambda: session.bench.undo())

    @reading
    def search_notes(query: str) -> str:
        """Search Stitch's notes on kernels, libraries, GPUs and its own building blocks, and the
        documents that the user has indexed."""
        passages, problems = Library().search(query)
        found = [f"[{passage.source}] {passage.text}" for passage in passages]
        return "\n\n".join([*(found or ["Nothing was found."]), *(p.message for p in problems)])

    return server


def serve_stdio(workspace: Path) -> None:
    with open_runner() as runner, closing(Session(workspace, runner)) as session:
        make_server(session).run("stdio")
