"""The agent kind: a policy that REINFORCE trains against an environment."""

from dataclasses import replace
from typing import Any

from kilnline.branches import language
from kilnline.branches.agent import stages
from kilnline.branches.agent.cost import PROMPT_TOKENS, scored_tokens
from kilnline.branches.agent.data.settings import AUDIT
from kilnline.branches.agent.settings import SMALL_CONTEXT, Settings
from kilnline.config.runtime import Runtime
from kilnline.core.locations import BUILTIN, HubDataset
from kilnline.core.plugins import is_plugin
from kilnline.engine.cost import Cost
from kilnline.lm.cost import language_cost, planned_dimensions
from kilnline.project.branch import Branch, Kind, Server, Stages
from kilnline.report.stage import report

_TERMS = {
    "mean reward": (
        "What the environment or the reward function pays, on seeds or rows that training does not "
        "draw. If such episodes begin as training ones do, the verdict counts them."
    ),
    "after REINFORCE": (
        "The trained policy. With train.constrained it can write only the listed actions, so only "
        "a row named unconstrained shows whether it writes valid ones by itself."
    ),
    "random": "Picks any valid action, each with the same chance.",
    "always": "Gives this decision or reply on every case.",
    "oracle": "Takes the legal action that the environment rewards most on each case.",
}


def _check_params(branch: Branch[Settings]) -> None:
    model = branch.settings.model
    if not model.chat_model:
        language.check_options(branch, model.small_policy(), SMALL_CONTEXT)


def _expected_cost(branch: Branch[Settings], number_bytes: int) -> Cost | None:
    settings = branch.settings
    if settings.data.reward or settings.data.task != AUDIT:
        return None  # only playing shows how long the episodes are
    if settings.model.chat_model:
        model = language.stored_dimensions(settings.model.chat_model, branch.kind.start_kind)
        prompt_tokens = PROMPT_TOKENS["chat"]
    else:
        model = planned_dimensions(settings.model.small_policy(), settings.tokenizer.vocab_size)
        prompt_tokens = PROMPT_TOKENS["small"]
    if model is None:
        return None
    action_tokens = scored_tokens(settings.train)
    cost = language_cost(
        model,
        prompt_tokens + action_tokens,
        number_bytes,
        recomputes=settings.train.activation_checkpointing,
        whole_logits=action_tokens,
    )
    cost = language.with_lora(cost, model, settings.model.lora_rank)
    if settings.train.kl:  # the reference policy keeps a copy of the trained weights
        cost = replace(cost, weights=cost.weights + cost.trained)
    return cost


def _server(settings: Settings) -> Server | None:
    if settings.data.reward or settings.source == BUILTIN or is_plugin(settings.source):
        return None

    def sample(runtime: Runtime, hurry: bool) -> Any:
        from kilnline.branches.agent.sources.remote import server_sample

        return server_sample(settings, runtime, hurry=hurry)

    return Server(settings.source, ("ingest", "train", "evaluate"), sample)


def _hub_files(dataset: HubDataset, name: str, settings: Settings) -> dict[str, str]:
    from kilnline.branches.agent.sources.remote import hub_files

    return hub_files(dataset, settings)


KIND = Kind(
    name="agent",
    settings=Settings,
    stages=Stages(
        stages.ingest,
        stages.tokenizer,
        stages.tokenize,
        stages.train,
        stages.evaluate,
        stages.export,
        report,
    ),
    borrowed={"tokenizer": ("train.warm_drill_steps",)},  # drills need tokens made for them
    terms=_TERMS,
    check_params=_check_params,
    cost=_expected_cost,
    starts_from="text",
    server=_server,
    hub_files=_hub_files,
)
