"""The warm start and GRPO, on TRL's trainers."""

import os
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from stitch_agents.jobs import JobError, Status
from stitch_agents.training.folder import STAGES, Example, Folder, Stage
from stitch_agents.training.recipe import Recipe, StageSettings
from stitch_agents.training.stages import examples_for
from stitch_agents.training.trainer import memory
from stitch_agents.training.trainer.client import Client
from stitch_agents.training.trainer.decoding import decode_in_a_graph
from stitch_agents.training.trainer.weights import end_tokens, load, loading, text_of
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


def _config(kind: Any, folder: Folder, stage: Stage, **own: Any) -> Any:
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    own |= _fitted(folder, stage, ranks)
    settings: StageSettings = getattr(folder.recipe, stage)
    on_gpu = torch.cuda.is_available()
    arguments = {
        "output_dir": str(folder.path / stage),
        "max_steps": settings.steps,
        "learning_rate": settings.learning_rate,
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": _accumulation(folder.recipe, stage, ranks),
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


def _accumulation(recipe: Recipe, stage: Stage, ranks: int) -> int:
    rows = recipe.grpo.prompts * recipe.grpo.rollouts if stage == "grpo" else recipe.sft.prompts
    micro_batch: int = getattr(recipe, stage).micro_batch
    if rows % (micro_batch * ranks):
        message = (
            f"A step of {stage} has {rows} replies, which cannot be shared out in micro-batches "
            f"of {micro_batch} over {ranks} processes."
        )
        raise JobError.of(Status.BAD_INPUT, "bad-recipe", message)
    return rows // (micro_batch * ranks)


def _gpu_bytes() -> int | None:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min((int(gpu.total_memory) for gpu in gpus), default=None)


def _longest(folder: Folder, stage: Stage, tokenizer: Any) -> int:
    """In tokens, a prompt with its reply. Before there are data, prompts count for nothing."""
    examples = examples_for(folder, stage) if folder.data() else []
    texts = (e.system + e.user + (e.reply or "") * (stage == "sft") for e in examples)
    known = len(tokenizer(max(texts, key=len, default="")).input_ids)
    return known + folder.recipe.model.reply_tokens * (stage == "grpo")


def _fitted(folder: Folder, stage: Stage, ranks: int) -> dict[str, int]:
    """TRL's arguments for these GPUs. Raises if none can make the stage fit."""
    recipe, available = folder.recipe, _gpu_bytes()
    if available is None or recipe.model.accelerate:  # which may shard the weights
        return {}
    with loading(name := recipe.model.name):
        tokens = _longest(folder, stage, AutoTokenizer.from_pretrained(name))
        footprint = memory.Footprint.of(
            AutoConfig.from_pretrained(name), recipe, stage, tokens, ranks
        )
    own_way = {"use_vllm", "generation_batch_size", "steps_per_generation"} & {*recipe.grpo.trl}
    if stage == "sft" or own_way:
        memory.require_fit(footprint, stage, 0, available)
        return {}
    steps = _accumulation(recipe, stage, ranks)
    return {
        "steps_per_generation": memory.sampling_steps(footprint, recipe, steps, ranks, available)
    }


def fit(folder: Folder, _: Client, ranks: int) -> None:
    """Refuses a recipe that cannot fit, before any data are made or weights fetched."""
    for stage in (stage for stage in STAGES if getattr(folder.recipe, stage).steps):
        _fitted(folder, stage, ranks)


def _train(trainer: Any, folder: Folder, stage: Stage, client: Client) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Reporter(client))
    last = folder.checkpoint(stage)
    trainer.train(resume_from_checkpoint=last and str(last[1]))


def sft(folder: Folder, client: Client) -> None:
    """The loss is on the replies alone, and none is cut short."""
    warm_up = folder.recipe.sft.steps // 20
    config = _config(SFTConfig, folder, "sft", max_length=None, warmup_steps=warm_up)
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
        num_generations=settings.rollouts,
        max_completion_length=folder.recipe.model.reply_tokens,
        temperature=settings.temperature,
        beta=settings.beta,
        loss_type="grpo",
        lr_scheduler_type="constant",
    )
    model, tokenizer = _model(folder)
    if torch.cuda.is_available() and not folder.recipe.model.accelerate:
        decode_in_a_graph(model)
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
