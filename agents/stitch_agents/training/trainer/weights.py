"""Loads a model, samples from it, and merges an adapter into it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, set_seed

from stitch_agents.jobs import JobError, Status
from stitch_agents.llm.dialect import TEMPERATURE
from stitch_agents.training.evaluation import held_out
from stitch_agents.training.folder import Example, Folder
from stitch_agents.training.recipe import ModelSettings
from stitch_agents.training.trainer.client import Client
from stitch_agents.training.trainer.decoding import decode_in_a_graph
from stitch_agents.training.trainer.prefixes import share_prefixes


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        message = f"The model {name} cannot be loaded: {str(error).strip()[:400]}"
        raise JobError.of(Status.BAD_INPUT, "bad-model", message) from error


def load(name: str, settings: ModelSettings, **placement: Any) -> tuple[Any, Any]:
    """A model and its tokenizer. An adapter's folder gives its base model with it, trainable."""
    is_adapter = Path(name, "adapter_config.json").is_file()
    base = str(PeftConfig.from_pretrained(name).base_model_name_or_path) if is_adapter else name
    with loading(base):
        tokenizer: Any = AutoTokenizer.from_pretrained(base)
        model: Any = AutoModelForCausalLM.from_pretrained(
            base,
            dtype=settings.dtype,
            use_kernels=False,  # or it fetches code from the Hub, and fails where it cannot
            **placement,
        )
    if not tokenizer.chat_template:
        message = (
            f"{base} has no chat template. Name a model that was tuned to follow instructions."
        )
        raise JobError.of(Status.BAD_INPUT, "bad-model", message)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if settings.share_prefixes:
        share_prefixes(model)
    if is_adapter:
        model = PeftModel.from_pretrained(model, name, is_trainable=True)
    return model, tokenizer


def text_of(example: Example, tokenizer: Any) -> str:
    """Its prompt as a server lays it out, less any first token that the tokenizer adds itself."""
    messages = example.prompt.messages
    text: str = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text.removeprefix(tokenizer.decode(tokenizer("").input_ids))


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})


def sample(folder: Folder, client: Client, weights: str) -> None:
    """At the temperature that the loop asks of a server."""
    recipe, examples = folder.recipe, held_out(folder)
    spread = {"device_map": "auto"} if torch.cuda.is_available() else {}
    model, tokenizer = load(weights, recipe.model, **spread)
    model = (model.merge_and_unload() if isinstance(model, PeftModel) else model).eval()
    ends = end_tokens(model, tokenizer)
    model.generation_config = GenerationConfig(
        max_new_tokens=recipe.model.reply_tokens,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        eos_token_id=ends,
        pad_token_id=tokenizer.pad_token_id,
    )
    if torch.cuda.is_available():
        decode_in_a_graph(model)
    set_seed(recipe.seed)
    for start in range(0, len(examples), recipe.eval.batch):
        texts = [text_of(e, tokenizer) for e in examples[start : start + recipe.eval.batch]]
        given = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        rows = model.generate(**given.to(model.device))[:, given.input_ids.shape[1] :].tolist()
        replies = [
            (tokenizer.decode(row, skip_special_tokens=True), set(row).isdisjoint(ends))
            for row in rows
        ]
        client.ask("replies", texts=replies)


def merge(folder: Folder, _: Client, adapter: str, out: str) -> None:
    """`out` appears whole, or not at all."""
    model, tokenizer = load(adapter, folder.recipe.model)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".stitch-", dir=Path(out).parent) as scratch:
        model.merge_and_unload().save_pretrained(staged := Path(scratch, "merged"))
        tokenizer.save_pretrained(staged)
        staged.replace(out)
