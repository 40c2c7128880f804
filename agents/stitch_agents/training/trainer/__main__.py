"""Does one task: ADDRESS FOLDER TASK, as `launch` passes them."""

import json
import sys
import traceback
from pathlib import Path

from stitch_agents.jobs import JobError, Status
from stitch_agents.training.folder import Folder
from stitch_agents.training.trainer.client import Client


def main(address: str, path: str, task: str) -> None:
    client, fields = Client(address), json.loads(task)
    try:
        from stitch_agents.training.trainer import learning, weights  # these take seconds

        name, folder = fields.pop("do"), Folder(Path(path))
        getattr(learning if name in ("fit", "sft", "grpo") else weights, name)(
            folder, client, **fields
        )
    except JobError as error:
        client.ask("fail", status=error.status, message=str(error))
    except Exception as error:
        traceback.print_exc()
        said = f"{type(error).__name__}: {str(error).strip()[:600]}"
        message = f"The trainer failed, and trainer.log has the traceback. {said}"
        client.ask("fail", status=Status.UNDECIDED, message=message)


if __name__ == "__main__":
    main(*sys.argv[1:])
