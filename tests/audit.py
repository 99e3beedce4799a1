"""Servers and tiny policies for the agent branch's tests."""

import asyncio
import functools
import queue
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import transformers

from kilnline.branches.agent.audit.cases import Action
from kilnline.branches.agent.audit.environment import AuditEnvironment, AuditGame, prompt_of
from kilnline.branches.agent.audit.generator import generate
from kilnline.branches.agent.chat import load_chat_tokenizer
from kilnline.branches.agent.connections import Connections, LocalConnection
from kilnline.branches.agent.environment import TRAINING_SEEDS
from kilnline.branches.agent.openenv.server import serve
from kilnline.branches.agent.tokenize import save_chat_tokenizer, train_tokenizer
from kilnline.config.runtime import Runtime
from kilnline.lm.architectures.modeling_conv import ConvConfig, ConvForCausalLM

FIXED = functools.partial(AuditGame, "fixed")


def audit_of(game=FIXED):
    return AuditEnvironment(Connections("builtin", game, Runtime()))


def training_prompts(count):
    return [prompt_of(case) for case in training_cases(count)]


def training_cases(count):
    return [generate(seed)[0] for seed in TRAINING_SEEDS[:count]]


@contextmanager
def audit_server(port=0, game=FIXED):
    """Our server in a thread. Yields its URL."""
    loop, ready = asyncio.new_event_loop(), queue.Queue()
    task = loop.create_task(serve(lambda: LocalConnection(game), "127.0.0.1", port, ready.put))

    def run():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.close()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield ready.get(timeout=60)
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()


@functools.cache
def audit_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        examples = [(prompt, prompt.legal[0]) for prompt in training_prompts(60)]
        tokenizer = train_tokenizer(examples, Action(*"|||").text().split("|"), 400)
        save_chat_tokenizer(tokenizer, Path(folder))
        return load_chat_tokenizer(Path(folder))


def random_model(family="llama", seed=0, **options):
    """Weights large enough that every token of the context matters."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    values = sizes | heads | tokens | {"vocab_size": len(audit_tokenizer())} | options
    torch.manual_seed(seed)
    if family == "conv":
        model = ConvForCausalLM(ConvConfig(**values))
    else:
        config = transformers.AutoConfig.for_model(family, **values)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model
