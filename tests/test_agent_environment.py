import json
import random
import re
from collections import Counter, defaultdict

import numpy as np
import pytest

from kilnline.branches.agent.audit import rules
from kilnline.branches.agent.audit.cases import Action, parse_action
from kilnline.branches.agent.audit.drills import Drills
from kilnline.branches.agent.audit.environment import INVALID, AuditGame, grade, prompt_of
from kilnline.branches.agent.audit.generator import generate
from kilnline.branches.agent.audit.outcomes import Judge, estimates, gap_closed
from kilnline.branches.agent.audit.prompts import describe
from kilnline.branches.agent.audit.varied import generate_varied, whole_tokens
from kilnline.branches.agent.environment import HELD_OUT_SEEDS, TRAINING_SEEDS, VALIDATION_SEEDS
from kilnline.branches.agent.settings import Settings
from kilnline.branches.agent.tokenize import train_tokenizer
from kilnline.config.schema import build
from kilnline.core.errors import KilnlineError
from kilnline.tokens.packed import IGNORED
from tests.audit import audit_of
from tests.audit_oracle import oracle


@pytest.fixture(scope="module")
def drawn():
    return [generate(seed) for seed in HELD_OUT_SEEDS[:6000]]


@pytest.fixture(scope="module")
def varied():
    return [generate_varied(seed) for seed in HELD_OUT_SEEDS[:6000]]


@pytest.fixture(params=["drawn", "varied"])
def either(request):
    return request.getfixturevalue(request.param)


def amounts(case):
    return [one["amount"] for one in case.observation["transactions"]]


def test_a_seed_fixes_the_case_and_seeds_differ(drawn):
    assert generate.__wrapped__(7) == drawn[7]
    assert len({describe(case) for case, _ in drawn}) == len(drawn)


def test_the_written_rules_give_every_answer(either):
    assert all(oracle(case) == answer in case.legal_actions() for case, answer in either)
    kinds = {(case.tier, answer.regulation_citation) for case, answer in either}
    assert kinds == {
        (tier, cited) for tier in rules.TIERS for cited in (*rules.TIERS[tier], "KYC-4", "NONE")
    }


def test_held_out_accounts_never_appear_in_training(drawn):
    seeds = [*VALIDATION_SEEDS[:2000], *random.Random(0).sample(TRAINING_SEEDS, 4000)]
    trained_on = {generate(seed)[0].target_id for seed in seeds}
    assert not trained_on & {case.target_id for case, _ in drawn}


def test_clean_cases_include_near_misses_of_every_rule(drawn):
    near = Counter()
    clean = [case for case, answer in drawn if answer.action_type == "APPROVE"]
    for case in clean:
        firms = {one["counterparty"] for one in case.observation["transactions"]}
        near["name"] += any(
            sum(map(str.__ne__, firm, listed)) == 1 for firm in firms for listed in rules.LISTED
        )
        near["two in the band"] += sum(9000 <= one < 10_000 for one in amounts(case)) == 2
        near["dormant"] += case.observation["account_metadata"]["status"] == "dormant"
        near["large"] += max(amounts(case)) >= 10_000
    assert min(near.values()) > 0.2 * len(clean)


def dependence(drawn, feature):
    """Chi-squared between a feature and the decision, in deviations above chance."""
    counts = defaultdict(Counter)
    for case, answer in drawn:
        counts[feature(case)][answer.action_type] += 1
    table = np.array(
        [[row[one] for one in ("FLAG", "APPROVE", "REQUEST_INFO")] for row in counts.values()]
    )
    expected = np.outer(table.sum(1), table.sum(0)) / table.sum()
    freedom = 2 * (len(table) - 1)
    return (((table - expected) ** 2 / expected).sum() - freedom) / np.sqrt(2 * freedom)


def test_only_the_evidence_predicts_the_decision(either):
    irrelevant = {
        "tier": lambda case: case.tier,
        "seed": lambda case: case.seed % 10,
        "start of the id": lambda case: case.target_id[:2],
        "end of the id": lambda case: case.target_id[-2:],
        "length": lambda case: len(amounts(case)),
        "currency": lambda case: case.observation["transactions"][0]["currency"],
        "note": lambda case: case.observation["transactions"][0].get("note"),
        "order of the rules": lambda case: case.observation["retrieved_regs"][0],
        "question": lambda case: describe(case, [["a", "b"], ["c", "d"]]).splitlines()[0],
    }
    assert not [name for name, feature in irrelevant.items() if dependence(either, feature) > 4]
    assert dependence(either, lambda case: case.observation["account_metadata"]["identity"]) > 50


@pytest.mark.parametrize(
    ("action", "answer", "reward"),
    [
        ("A FLAG SAN-1", "FLAG SAN-1", 1),
        ("A FLAG STR-2", "FLAG SAN-1", 0.5),
        ("A FLAG SAN-1,STR-2,DOR-3,KYC-4", "FLAG SAN-1", 0.5),
        ("A APPROVE SAN-1", "FLAG SAN-1", -5),
        ("A REQUEST_INFO SAN-1", "FLAG SAN-1", 0),
        ("A FLAG NONE", "APPROVE NONE", -1),
        ("A APPROVE NONE", "APPROVE NONE", 1),
        ("A FLAG KYC-4", "REQUEST_INFO KYC-4", -1),
        ("A APPROVE NONE", "REQUEST_INFO KYC-4", 0),
        ("INVENTED APPROVE NONE", "APPROVE NONE", -5),
    ],
)
def test_rewards(action, answer, reward):
    assert grade(Action(*action.split()), Action("A", *answer.split())) == reward


def test_an_invalid_action_is_penalised_and_nothing_is_sent_for_it():
    (case, answer), sent = generate(0), []

    class Recording(AuditGame):
        def step(self, action):
            sent.append(action)
            return super().step(action)

    environment = audit_of(lambda: Recording("fixed"))
    assert environment.rewards([(case, None), (case, answer)]) == [INVALID, 1]
    assert sent == [answer._asdict()]


def names_and_thresholds(cases):
    names = {one for case in cases for one in re.findall(r" ([A-Z][a-z]{5})\b", describe(case))}
    rules_text = " ".join(text for case in cases for text in case.observation["retrieved_regs"])
    return names, set(re.findall(r"\d+,000", rules_text))


def test_held_out_varied_cases_share_no_name_or_threshold_with_training(varied):
    seeds = [*VALIDATION_SEEDS[:500], *TRAINING_SEEDS[:1500]]
    trained_on = names_and_thresholds([generate_varied(seed)[0] for seed in seeds])
    held_out = names_and_thresholds([case for case, _ in varied])
    for seen, unseen in zip(trained_on, held_out, strict=True):
        assert len(unseen) > 10 and not seen & unseen
    assert {len(amounts(case)) for case, _ in varied} == set(range(4, 11))


def test_varied_cases_cannot_be_decided_without_their_own_regulations(varied):
    """With another case's list and thresholds, even the oracle misses most violations."""
    found = defaultdict(list)
    for (case, answer), (other, _) in zip(varied, varied[3:], strict=False):
        swapped = case.observation | {"retrieved_regs": other.observation["retrieved_regs"]}
        found[answer.regulation_citation].append(
            oracle(case._replace(observation=swapped)) == answer
        )
    assert max(np.mean(found[rule]) for rule in ("SAN-1", "STR-2")) < 0.3
    assert np.mean(found["DOR-3"]) < 0.8
    clean = [amounts(case) for case, answer in varied if answer.action_type == "APPROVE"]
    assert np.mean([max(Counter(one // 1000 for one in own).values()) >= 3 for own in clean]) > 0.25


def test_the_drills_labels_are_true_of_their_text(varied):
    examples = [(prompt_of(case), "") for case, _ in varied[:60]]
    tokenizer = train_tokenizer(examples, whole_tokens(), 300)
    tokens, positions, labels = Drills(tokenizer).row(random.Random(0), 5000)
    words, checked = [tokenizer.decode([one]) for one in tokens], Counter()
    for at, label in enumerate(labels):
        said = "" if label in (IGNORED, tokens[at]) else tokenizer.decode([label])
        before = words[at - positions[at] : at]
        numbers = [int(one) for one in before if re.fullmatch(r" \d+", one)]
        if said.isdigit():
            assert int(said) == min(numbers.count(int(words[at])), 4)
        elif said in ("<", ">"):
            assert (said == ">") == (numbers[-1] > max(numbers[:-1], default=0))
        elif said in ("-", "=") and not words[at].startswith(" "):
            assert (said == "=") == (before[-1] + words[at] in "".join(before))
        checked[said] += 1
    assert min(checked[one] for one in "012<>-=") > 20


def test_parsing_repairs_nothing():
    action = Action("A1", "FLAG", "SAN-1")
    text = action.text()
    assert parse_action(f" {text}\n", "A1") == action
    assert parse_action(json.dumps(action._asdict(), sort_keys=True), "A1") == action
    wrong = [
        *("", "FLAG", text[:-1], f"Sure! {text}", text * 2, "[" * 10**5),
        *(text.replace("FLAG", "flag"), text.replace("A1", "A2"), text.replace('"SAN-1"', "null")),
        *(text[:-1] + ', "why": "x"}', text[:-1] + ', "action_type": "APPROVE"}'),
        json.dumps(list(action._asdict().items())),
    ]
    assert [parse_action(one, "A1") for one in wrong] == [None] * len(wrong)


def test_measures_count_what_they_name(drawn):
    cases, answers = zip(*drawn[:300], strict=True)
    judge = Judge(audit_of(), cases)
    assert judge.answers == list(answers)
    share = np.mean([answer.action_type == "FLAG" for answer in answers])
    constants = judge.constants()
    approve, flag = estimates(constants["APPROVE"]), estimates(constants["FLAG"])
    assert (approve["miss_rate"].value, approve["false_alarm_rate"].value) == (1, 0)
    assert (flag["miss_rate"].value, flag["false_alarm_rate"].value) == (0, 1)
    assert flag["accuracy"].value == pytest.approx(share, abs=1e-6)
    commonest = Counter(one[2] for one in answers if one[1] == "FLAG").most_common(1)[0][1] / 300
    assert flag["citation_accuracy"].value == pytest.approx(commonest / share, abs=1e-6)
    assert flag["reward"].value == pytest.approx((share + commonest) / 2 - (1 - share), abs=1e-6)
    assert 0 < flag["miss_rate"].high < 0.05
    silent = estimates(judge.outcomes([None] * 300))
    assert (silent["reward"].value, silent["valid_action_rate"].value) == (INVALID, 0)
    assert estimates(judge.random_outcomes())["accuracy"].value == pytest.approx(1 / 3, abs=1e-6)


def test_the_gap_is_a_paired_share_and_needs_a_better_oracle():
    constant = np.random.default_rng(0).normal(size=50)
    assert gap_closed(constant + 1.5, constant, constant + 2) == (0.75, 0.75, 0.75)
    assert gap_closed(constant + 1, constant, constant) is None


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"source": "hf://owner/name"}, "agent.source.*agent.data.questions"),
        ({"source": "127.0.0.1:8000"}, "agent.source"),
        ({"source": "http://127.0.0.1:port"}, "agent.source"),
        ({"source": "http://me:secret@127.0.0.1"}, "agent.source: the URL is stored"),
        ({"data": {"questions": "s3://a/b.csv"}}, "agent.data.questions"),
        ({"data": {"task": "text", "questions": "q.csv"}}, "agent.data.questions: the text task"),
        ({"data": {"prompt": "{board}"}}, "agent.data.prompt: the audit task"),
        ({"model": {"lora_rank": 4}}, "agent.model.lora_rank"),
        ({"model": {"chat_model": "https://a/b"}}, "agent.model.chat_model"),
        ({"model": {"heads": 3}}, "agent.model.hidden"),
        ({"model": {"chat_model": "a/b"}, "export": {"formats": ["gguf"]}}, "agent.export.formats"),
        ({"train": {"samples": 1}}, "agent.train.samples"),
        ({"train": {"epochs": 1}}, "agent.train.epochs"),
        ({"train": {"compile": True}}, "agent.train.compile"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, key):
    with pytest.raises(KilnlineError, match=key):
        build(Settings, values, "agent")
