"""The warm start and GRPO, on TRL's trainers."""

import os
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from stitch_agents.jobs import JobError, Status
from stitch_agents.training.folder import Example, Folder, Stage
from stitch_agents.training.recipe import StageSettings
from stitch_agents.training.stages import examples_for
from stitch_agents.training.trainer.client import Client
from stitch_agents.training.trainer.weights import end_tokens, load, text_of
from stitch_agents.training.trainer.windows import score_replies_only

_FIGURES = ("loss", "grad_norm", "learning_rate", "mean_token_accuracy", "kl", "entropy")


class _Reporter(TrainerCallback):  # type: ignore[misc]
    def __init__(self, client: Client) -> None:
        self._client = client

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._client.ask("go_on", step=state.global_step):
            control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        logs = given["logs"]
        if state.is_world_process_zero and "loss" in logs:
            figures = {name: float(logs[name]) for name in _FIGURES if logs.get(name) is not None}
            self._client.ask("report", step=state.global_step, figures=figures)


def _model(folder: Folder) -> tuple[Any, Any]:
    """With the warm start's adapter, or a new one. A trainer that resumes loads its own over it."""
    settings, warm = folder.recipe.model, folder.checkpoint("sft")
    set_seed(folder.recipe.seed)
    model, tokenizer = load(str(warm[1]) if warm else settings.name, settings)
    if not isinstance(model, PeftModel):
        sizes: dict[str, Any] = {"r": settings.lora_rank, "lora_alpha": settings.lora_alpha}
        lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **sizes)
        model = get_peft_model(model, lora)
    if not torch.cuda.is_available():
        score_replies_only(model)
    return model, tokenizer


def _config(kind: Any, folder: Folder, stage: Stage, rows: int, **own: Any) -> Any:
    """`rows` is how many replies one step learns from, on all ranks together."""
    settings: StageSettings = getattr(folder.recipe, stage)
    on_gpu = torch.cuda.is_available()
    arguments = {
        "output_dir": str(folder.path / stage),
        "max_steps": settings.steps,
        "learning_rate": settings.learning_rate,
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": _accumulation(stage, rows, settings.micro_batch),
        "save_steps": settings.save_every,
        "save_total_limit": 2,
        "logging_steps": 1,
        "seed": folder.recipe.seed,
        "use_cpu": not on_gpu,
        "bf16": on_gpu and folder.recipe.model.dtype == "bfloat16",
        "activation_checkpointing": on_gpu,
        "report_to": "none",
        "disable_tqdm": True,
    }
    try:
        return kind(**arguments | own | settings.trl)
    except (TypeError, ValueError) as error:
        message = f"TRL refuses the settings of [{stage}]: {error}"
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message) from error


def _accumulation(stage: Stage, rows: int, micro_batch: int) -> int:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if rows % (micro_batch * ranks):
        message = (
            f"A step of {stage} has {rows} replies, which cannot be shared out in micro-batches "
            f"of {micro_batch} over {ranks} processes."
        )
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message)
    return rows // (micro_batch * ranks)


def _train(trainer: Any, folder: Folder, stage: Stage, client: Client) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Reporter(client))
    last = folder.checkpoint(stage)
    trainer.train(resume_from_checkpoint=last and str(last[1]))


def sft(folder: Folder, client: Client) -> None:
    """The loss is on the replies alone, and none is cut short."""
    settings = folder.recipe.sft
    warm_up = settings.steps // 20
    config = _config(
        SFTConfig, folder, "sft", settings.prompts, max_length=None, warmup_steps=warm_up
    )
    model, tokenizer = _model(folder)
    rows = [
        {"prompt": e.prompt.messages, "completion": [{"role": "assistant", "content": e.reply}]}
        for e in examples_for(folder, "sft")
    ]
    data = Dataset.from_list(rows)
    trainer = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    _train(trainer, folder, "sft", client)


def _head_start(example: Example, share: float, tokenizer: Any) -> str:
    tokens = tokenizer(example.reply or "", add_special_tokens=False).input_ids
    return str(tokenizer.decode(tokens[: int(share * len(tokens))]))


def grpo(folder: Folder, client: Client) -> None:
    settings, examples = folder.recipe.grpo, examples_for(folder, "grpo")
    config = _config(
        GRPOConfig,
        folder,
        "grpo",
        settings.prompts * settings.rollouts,
        num_generations=settings.rollouts,
        max_completion_length=folder.recipe.model.reply_tokens,
        temperature=settings.temperature,
        beta=settings.beta,
        loss_type="grpo",
        lr_scheduler_type="constant",
    )
    model, tokenizer = _model(folder)
    ends = end_tokens(model, tokenizer)
    starts = [_head_start(example, settings.head_start, tokenizer) for example in examples]
    rows = [
        {"prompt": text_of(example, tokenizer) + starts[number], "number": number}
        for number, example in enumerate(examples)
    ]
    rows *= -(-settings.prompts // len(rows))  # TRL drops a step that it cannot fill

    def verifier(
        completions: list[str], completion_ids: list[list[int]], number: list[int], **_: Any
    ) -> Any:
        given = zip(number, completions, completion_ids, strict=True)
        replies = [(n, starts[n] + text, ids[-1] not in ends) for n, text, ids in given]
        return client.ask("reward", replies=replies)

    data = Dataset.from_list(rows)
    trainer = GRPOTrainer(model, verifier, config, data, processing_class=tokenizer)
    _train(trainer, folder, "grpo", client)
