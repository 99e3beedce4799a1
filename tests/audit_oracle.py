"""The regulations as a program. It sees what a policy sees, and nothing of the generator."""

import re

from kilnline.branches.agent.audit import rules
from kilnline.branches.agent.audit.cases import (
    APPROVE,
    FLAG,
    NO_CITATION,
    REQUEST_INFO,
    Action,
    Case,
)


def oracle(case: Case) -> Action:
    account = case.observation["account_metadata"]
    transactions = case.observation["transactions"]
    amounts = [transaction["amount"] for transaction in transactions]
    texts = {text.partition(":")[0]: text for text in case.observation["retrieved_regs"]}
    names = texts.get(rules.SANCTIONS, "").rpartition(":")[2]
    listed = [name.strip() for name in names.split(",") if name]
    low, high = _amounts_in(texts.get(rules.STRUCTURING), rules.JUST_UNDER, rules.THRESHOLD)
    [limit] = _amounts_in(texts.get(rules.DORMANCY), rules.THRESHOLD)
    is_large = any(amount >= limit for amount in amounts)
    broken = {
        rules.SANCTIONS: any(row.get("counterparty") in listed for row in transactions),
        rules.STRUCTURING: sum(low <= amount < high for amount in amounts) >= 3,
        rules.DORMANCY: account.get("status") == "dormant" and is_large,
    }
    for regulation, is_broken in broken.items():
        if is_broken and regulation in texts:
            return Action(case.target_id, FLAG, regulation)
    if account.get("identity", "verified") != "verified":
        return Action(case.target_id, REQUEST_INFO, rules.IDENTITY)
    return Action(case.target_id, APPROVE, NO_CITATION)


def _amounts_in(text: str | None, *usual: int) -> list[int]:
    """Return the amounts in a regulation, or the fixed level's if it is worded otherwise."""
    found = [int(digits.replace(",", "")) for digits in re.findall(r"\d+(?:,\d{3})+", text or "")]
    return found if len(found) == len(usual) else list(usual)
