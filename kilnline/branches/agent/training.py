"""The train stage: a starting policy, and then REINFORCE."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.branches.agent.chat import ChatEncoder, load_chat_tokenizer
from kilnline.branches.agent.data.settings import PROMPTS
from kilnline.branches.agent.data.store import read_task
from kilnline.branches.agent.environments import open_environment
from kilnline.branches.agent.policy import Policy, recompute_activations
from kilnline.branches.agent.prompts.environment import PromptEnvironment
from kilnline.branches.agent.reinforce import Reinforce
from kilnline.branches.agent.saved import BEFORE
from kilnline.branches.agent.settings import SMALL_CONTEXT, ModelSettings, ReinforceSettings
from kilnline.branches.agent.warm_start import warm_policy
from kilnline.config.runtime import Runtime
from kilnline.core.files import atomic_folder
from kilnline.core.progress import say
from kilnline.engine.checkpoints import Folders
from kilnline.engine.history import History, write_history
from kilnline.engine.loop import params_record, train
from kilnline.engine.optimizers import rate_for_width
from kilnline.engine.ranks import is_main_rank
from kilnline.engine.saved_steps import SavedSteps
from kilnline.lm.locate import find_model
from kilnline.lm.models import load_model, save_model
from kilnline.lm.pretrained import extend_context, save_merged, tuning_share, with_lora
from kilnline.scoring.lineage import inherit_lineage


def train_policy(
    shape: ModelSettings, settings: ReinforceSettings, runtime: Runtime, folders: Folders
) -> None:
    if shape.chat_model:
        source, commit = find_model(shape.chat_model, "text", "agent.model.chat_model")
        tokenizer = load_chat_tokenizer(source)
        model = load_model(source)
        extend_context(model, SMALL_CONTEXT)  # a small text model's is shorter than a case
        warm_history = History()
        if settings.lr is None:
            settings = replace(settings, lr=_tuning_rate(model, shape, settings))
    else:
        source = folders.tokenizer
        commit = None
        tokenizer = load_chat_tokenizer(source)
        model, warm_history = warm_policy(shape, settings, runtime, folders)
    encoder = ChatEncoder(tokenizer)
    settings = replace(settings, free_entropy=settings.free_entropy_for(shape))
    if is_main_rank():
        say(f"REINFORCE: entropy {settings.entropy:g}, free_entropy {settings.free_entropy:g}")
    writing = atomic_folder(folders.output) if is_main_rank() else nullcontext()
    with writing as output:
        if output:
            save_model(model, output / BEFORE)
        model = model.float()
        if settings.activation_checkpointing:
            recompute_activations(model)
        adapted = None
        if shape.lora_rank:
            key = "agent.model.lora_rank"
            adapted = with_lora(model, shape.lora_rank, settings.seed, key, tokens=[encoder.end])
        policy = Policy(
            model,
            encoder,
            constrained=settings.constrained,
            max_action_tokens=settings.max_action_tokens,
        )
        with _objective(policy, settings, runtime, folders.tokens) as objective:
            checkpoints = folders.checkpoints(commit=commit)
            history = train(objective, settings, runtime, checkpoints, "REINFORCE")
        if not output:
            return

        def add_tokenizer(folder: Path) -> None:
            if shape.chat_model:
                tokenizer.save_pretrained(folder)
            else:
                folders.add_tokenizer(folder)

        def save_step(folder: Path) -> None:
            save_merged(model, adapted, folder)
            add_tokenizer(folder)

        saved_steps = SavedSteps(checkpoints.folder, settings.save_every)
        saved_steps.write_models(model, history.steps, output, save_step)
        model = adapted.merge_and_unload() if adapted else model
        save_model(model, output)
        add_tokenizer(output)
        if shape.chat_model:
            inherit_lineage(source, commit, output)
        params = params_record(shape, settings)
        if commit:
            params["model"]["chat_model_commit"] = commit
        history.follow(warm_history)
        write_history(history, params, model.num_parameters(), output, folders.reports)


def _tuning_rate(model: Any, shape: ModelSettings, settings: ReinforceSettings) -> float:
    """Return what `lr: auto` is for a chat model. Rewards are noisier than text, so it is low."""
    width = model.get_input_embeddings().weight.shape[1]
    rate = rate_for_width(settings, width) * tuning_share(model, lora=bool(shape.lora_rank))
    return float(f"{rate:.2g}")


@contextmanager
def _objective(
    policy: Policy, settings: ReinforceSettings, runtime: Runtime, tokens: Path
) -> Iterator[Reinforce]:
    task = read_task(tokens)
    if task.task == PROMPTS:
        prompts = PromptEnvironment(tokens)
        prompts.require_room(policy.encoder.prompts, policy.room)
        yield Reinforce(policy, prompts, settings)
        return
    with open_environment(task, runtime) as environment:
        environment.connections.is_sparing = True  # until every process has one connection
        objective = Reinforce(policy, environment, settings)
        environment.connections.is_sparing = False  # the processes meet before the first step
        yield objective
