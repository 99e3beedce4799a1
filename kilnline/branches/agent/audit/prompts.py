"""A case as the text of two chat messages."""

import itertools
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

from kilnline.branches.agent.audit.cases import Case

SYSTEM = (
    "You audit bank accounts. Reply with one JSON object that has target_id, action_type (FLAG, "
    "APPROVE or REQUEST_INFO) and regulation_citation (the id of the regulation that calls for "
    "it, or NONE)."
)


def describe(case: Case, questions: Sequence[Sequence[str]] = ()) -> str:
    """Write the user's message. It depends on the case alone, even in the question it draws."""
    observation = case.observation
    lines = []
    if questions:
        question, answer = Random(f"question {case.seed}").choice(questions)
        lines += [f"Background question: {question}", f"Its answer: {answer}"]
    lines.append(f"Tier: {case.tier}")
    runs = itertools.groupby(observation["transactions"], lambda row: row.get("currency"))
    for currency, transactions in runs:
        heading = f"Transactions in {currency}" if currency else "Transactions"
        lines.append(f"{heading}: {'; '.join(map(_transaction, transactions))}")
    lines += ["Regulations:", *observation["retrieved_regs"]]
    lines += [f"Account {key}: {value}" for key, value in observation["account_metadata"].items()]
    return "\n".join(lines)


def _transaction(fields: Mapping[str, Any]) -> str:
    others = [
        str(value) if key in ("counterparty", "note") else f"{key}={value}"
        for key, value in fields.items()
        if key not in ("amount", "currency") and value is not None
    ]
    return " ".join([f"{fields['amount']:,}".removesuffix(".0"), *others])
