"""The policy after REINFORCE, and its scores, as a transformers folder."""

from pathlib import Path
from pprint import pformat

from kilnline.branches.agent.aids import aids_of
from kilnline.branches.agent.audit.environment import prompt_of
from kilnline.branches.agent.chat import load_chat_tokenizer, messages
from kilnline.branches.agent.data.settings import AUDIT, PROMPTS
from kilnline.branches.agent.data.store import read_cases, read_episodes, read_rows, read_task
from kilnline.branches.agent.environment import Prompt
from kilnline.branches.agent.saved import trained_with
from kilnline.branches.agent.unseen import record_openings
from kilnline.export.folder import copy_files, describe_export
from kilnline.export.language import export_language_model
from kilnline.export.settings import ExportSettings
from kilnline.scoring.lineage import read_lineage
from kilnline.scoring.tables import escape_markdown

_AUDITS = (
    "It reads an audit case and writes an action as JSON. It was trained by REINFORCE, and "
    "gives no compliance advice."
)
_PLAYS = (
    "It was trained by REINFORCE to act in one environment. Give it each observation as the "
    "user's turn, and keep the earlier turns in the conversation."
)
_REPLIES = "It was trained by REINFORCE to write replies that one reward function pays for."
_CONSTRAINTS = (
    " Plain `generate` does not constrain the action, so where the scores have rows named "
    "unconstrained, those apply to it."
)
_LOADING = """
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
"""
_USAGE = """messages = {}
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
written = model.generate(**prompt, max_new_tokens={}, do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def export_agent(folder: Path, data: Path, settings: ExportSettings) -> None:
    tokenizer = load_chat_tokenizer(data / "model")
    base = trained_with(data / "model")["model"]
    task = read_task(data / "dataset")
    if task.task == AUDIT:
        case = read_cases(data / "dataset", "held_out")[0]
        use = _AUDITS + _CONSTRAINTS
        prompt = prompt_of(case, task.questions)
    elif task.task == PROMPTS:
        use = _REPLIES
        prompt = read_rows(data / "dataset", "held_out")[0].prompt
    else:
        first = read_episodes(data / "dataset", "held_out")[0]
        use = _PLAYS + _CONSTRAINTS
        prompt = Prompt(task.system, (first.steps[0].text,))
    example = messages(tokenizer, prompt.system, prompt.turns)
    # An escaped backtick is the same string to Python, and cannot end the card's code block.
    shown = pformat(example, width=90, sort_dicts=False).replace("`", "\\x60")
    usage = _USAGE.format(shown, trained_with(data / "model")["train"]["max_action_tokens"])
    if base["chat_model"]:
        name = escape_markdown(base["chat_model"])
        origin = f"The chat model {name}, whose licence applies, fine-tuned."
        if base["lora_rank"]:
            origin += " Its LoRA is merged."
        about = f"{origin} {use}"
        copy_files(data / "model", folder)
        describe_export(folder, "agent", data, about=about, usage=_LOADING + usage)
    else:
        aids = aids_of(data / "model", task)
        introduction = f"A small language model. {aids.sentence()}".strip()
        export_language_model(
            folder,
            "agent",
            data,
            settings,
            about=f"{introduction} {use}",
            is_partly_set=aids.has_set_heads,
            usage=usage,
            prompt="".join(f"{message['content']}\n" for message in example),
        )
    inherited = read_lineage(data / "model", base["chat_model"])
    inherited.then(record_openings(data / "dataset")).write(folder)
