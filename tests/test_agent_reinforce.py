import copy
import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from kilnline.branches.agent.audit.cases import Case
from kilnline.branches.agent.audit.environment import INVALID, prompt_of
from kilnline.branches.agent.audit.prompts import SYSTEM
from kilnline.branches.agent.chat import ChatEncoder
from kilnline.branches.agent.environment import Episode, Prompt, Step, play
from kilnline.branches.agent.policy import Policy, recompute_activations
from kilnline.branches.agent.reinforce import Reinforce
from kilnline.branches.agent.sampler import Sampler
from kilnline.branches.agent.settings import ModelSettings, ReinforceSettings
from kilnline.branches.agent.trees import can_share
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.engine.learner import Learner
from kilnline.engine.loop import train
from kilnline.engine.ranks import Ranks
from tests.audit import audit_of, audit_tokenizer, random_model, training_cases, training_prompts
from tests.games import Echo, Recall, text_of

MAMBA = {"num_heads": 2, "head_dim": 16, "state_size": 4, "n_groups": 1, "chunk_size": 32}
EVERY_STEP = Runtime(device="cpu", progress=False, checkpoint_seconds=0)


class Bandit:
    """One case with six arms."""

    payouts = (1.0, 0.5, -5.0, 0.0, -1.0, 2.0)

    case = Case(
        0,
        "all",
        {"transactions": [], "account_metadata": {"target_id": "K4"}, "retrieved_regs": ["R"]},
    )

    def reset(self, seed):
        return {"observation": self.case.observation}

    def step(self, action):
        return {"reward": self.payouts[self.case.legal_actions().index(tuple(action.values()))]}


def policy_of(model, constrained=True, max_action_tokens=6):
    encoder = ChatEncoder(audit_tokenizer())
    return Policy(model, encoder, constrained=constrained, max_action_tokens=max_action_tokens)


def objective_of(environment, model=None, **changes):
    defaults = {"steps": 4, "batch_size": 7, "samples": 4, "validation_cases": 2, "validations": 1}
    settings = ReinforceSettings(**defaults | {"precision": "float32"} | changes)
    policy = policy_of(model or random_model(), settings.constrained)
    return Reinforce(policy, environment, settings)


def plain_log_prob(model, prompt, action, legal=None):
    """Token by token from the model's own forward pass, with forbidden tokens masked."""
    logits = model(input_ids=torch.tensor([prompt + action]), use_cache=False).logits[0]
    total = 0
    for at, token in enumerate(action):
        row = logits[len(prompt) - 1 + at]
        allowed = [*{one[at] for one in legal if one[:at] == action[:at]}] if legal else slice(None)
        total = total + row[token] - row[allowed].logsumexp(0)
    return total


def plain_log_probs(policy, prompt):
    encode, end = policy.encoder.tokenizer.encode, policy.encoder.end
    legal = [(*encode(one, add_special_tokens=False), end) for one in prompt.legal]
    [tokens] = policy.encoder.prompts([prompt])
    return torch.stack([plain_log_prob(policy.model, tokens, one, legal) for one in legal])


def gradient(model, value):
    return parameters_to_vector(torch.autograd.grad(value, list(model.parameters())))


@pytest.mark.parametrize(
    ("family", "options", "shares"),
    [
        ("llama", {"attention_dropout": 0.5}, True),
        ("qwen2", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 16}, True),
        ("mamba2", MAMBA, False),
        ("conv", {"pair_buckets": 101}, False),
    ],
)
def test_constrained_log_probs_are_the_masked_models(family, options, shares):
    policy, cases = policy_of(random_model(family, **options)), training_prompts(2)
    cases += [Prompt(None, ("a", "b", "c"), legal) for legal in [("go", "go north", "x"), ("one",)]]
    policy.train()
    assert can_share(policy.model) == shares
    with torch.no_grad():
        found = policy.weigh(cases).scores.log_probs
        for case, row in zip(cases, found, strict=True):
            expected = plain_log_probs(policy, case)
            torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)
            assert row.exp().sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("constrained", [True, False])
def test_samples_come_as_often_as_their_log_probs_say(constrained):
    policy, count = policy_of(random_model(), constrained, max_action_tokens=1), 500
    evenly = ((np.arange(count) + 0.5) / count)[None, :, None]
    [prompt], sampler = training_prompts(1), Sampler(policy, SYSTEM, [(0, 0, 0)], count)
    sampler.uniforms = lambda _: evenly[0]
    with torch.no_grad():
        sampler(
            [Episode(0, 0, tuple(range(count)), (Step(prompt.turns[0], prompt.legal, 0, False),))]
        )
    if constrained:
        log_probs = sampler.chosen()[0]
    else:
        log_probs = sampler.written(policy, np.ones(1, bool))
        np.testing.assert_allclose(-sampler.free_surprise(), log_probs.detach(), atol=1e-4)
    probabilities = log_probs[0].exp().detach().numpy()
    _, same, counts = np.unique(probabilities, return_inverse=True, return_counts=True)
    assert len(counts) > 5
    np.testing.assert_allclose(counts[same] / count, probabilities, atol=1.01 / count)


@pytest.mark.parametrize("family", ["llama", "conv"])
def test_free_samples_follow_the_model_to_their_last_token(family):
    model, cases = random_model(family), training_prompts(3)
    policy, uniforms = policy_of(model, False), np.random.default_rng(0).random((3, 5, 6))
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    lengths = set()
    with torch.no_grad():
        model.lm_head.bias[policy.encoder.end] = 5  # so that samples end at different lengths
        prompts = policy.tokens(cases)
        groups = [[one.tokens for one in group] for group in policy.write(prompts, uniforms)]
        log_probs = policy.score_written(prompts, groups).view(3, 5)
        for row, sample in np.ndindex(3, 5):
            prompt, action = prompts[row], ()
            while len(action) < 6 and policy.encoder.end not in action:
                shares = model(torch.tensor([prompt + action])).logits[0, -1].softmax(0)
                point = 1 - uniforms[row, sample, len(action)]
                action += (int((shares.cumsum(0) < point).sum()),)
            expected = plain_log_prob(model, prompt, action)
            assert abs(log_probs[row, sample] - expected) < 1e-4
            lengths.add(len(action))
    assert len(lengths) > 2


def test_deciding_takes_the_likeliest_allowed_token_each_time():
    policy, cases = policy_of(random_model(seed=3)), training_prompts(6)
    prompts, choices = policy.encoder.prompts(cases), policy.encoder.choices(cases)
    expected = []
    for prompt, (written, tails) in zip(prompts, choices, strict=True):
        legal = [written + tail for tail in tails]
        while written not in legal:
            logits = policy.model(torch.tensor([prompt + written])).logits[0, -1]
            allowed = {one[len(written)] for one in legal if one[: len(written)] == written}
            written += (max(allowed, key=logits.__getitem__),)
        expected.append(policy.encoder.decode(written))
    assert policy.decide(cases) == expected


def exact_bandit_gradient(objective, entropy=0.0, kl=0.0):
    case = prompt_of(Bandit.case)
    log_probs = plain_log_probs(objective.policy, case)
    returns = torch.tensor(Bandit.payouts) - entropy * log_probs
    if kl:
        returns = returns - kl * (log_probs - plain_log_probs(objective.reference, case))
    return log_probs.detach().exp(), -gradient(objective.model, (log_probs.exp() * returns).sum())


def estimated_gradient(objective, rows):
    loss = objective(objective.batch(0, range(rows)))
    return gradient(objective.model, (loss.total + loss.penalty) / loss.terms)


@pytest.mark.parametrize("weights", [{}, {"entropy": 0.7, "kl": 1.3}])
def test_the_expected_gradient_on_a_bandit_is_the_exact_one(weights, monkeypatch):
    objective = objective_of(audit_of(Bandit), samples=2, format_weight=0, **weights)
    objective.model.load_state_dict(random_model(seed=1).state_dict())  # away from the reference
    shares, exact = exact_bandit_gradient(objective, **weights)
    drawing = 1 - (shares.cumsum(0) - shares / 2).double().numpy()  # a number that draws each arm
    expected = 0
    for pair in itertools.product(range(6), repeat=2):
        uniforms = drawing[list(pair), None]
        monkeypatch.setattr(Sampler, "uniforms", lambda *_, uniforms=uniforms: uniforms)
        expected = expected + shares[list(pair)].prod() * estimated_gradient(objective, 1)
    assert (expected - exact).norm() < 1e-4 * exact.norm()


def test_real_draws_approach_the_exact_gradient():
    objective = objective_of(audit_of(Bandit), samples=2000, format_weight=0)
    _, exact = exact_bandit_gradient(objective)
    assert (estimated_gradient(objective, 8) - exact).norm() < 0.05 * exact.norm()


def test_the_gradient_over_two_turns_is_that_of_the_expected_return():
    """Worked out from the model's own pass over each conversation, on the actions' tokens alone."""

    class OneSecret(Recall):
        def reset(self, seed):
            return super().reset(0)

        def step(self, action):
            reply = super().step(action)
            return reply | {"reward": reply["reward"] + 0.5 * (action["message"] == "no")}

    objective = objective_of(text_of(OneSecret), samples=4000, format_weight=0)
    policy, expected = objective.policy, 0
    for first, second in itertools.product(range(2), range(4)):

        def actor(episodes, picks=(first, second)):
            return [[one.steps[-1].legal[picks[len(one.actions)]]] for one in episodes]

        [episode] = play(objective.environment, actor, [0])
        opening, closing = (plain_log_probs(policy, one) for one in episode.prompts(None))
        expected = expected + (opening[first] + closing[second]).exp() * episode.total
    exact = -gradient(objective.model, expected)
    assert (estimated_gradient(objective, 8) - exact).norm() < 0.06 * exact.norm()


def test_the_format_loss_is_what_the_constraints_take_away():
    policy, case = policy_of(random_model()), prompt_of(Bandit.case)
    draws = policy.weigh([case])
    [tree], [prompt], expected = draws.trees, draws.prompts, 0
    for node, sees in enumerate(tree.sees):
        tokens = [*prompt, *tree.tokens[sees[1:]]]
        shares = policy.model(torch.tensor([tokens])).logits[0, -1].softmax(0)
        expected -= shares[tree.edge_tokens[tree.edge_nodes == node]].sum().log()
    padded = policy.weigh([case, *training_prompts(3)])
    torch.testing.assert_close(padded.scores.format_loss[0], expected)
    assert policy.encoder.end in tree.edge_tokens


@pytest.mark.parametrize(("game", "constrained"), [(None, True), (None, False), (Echo, True)])
def test_uneven_pieces_and_recomputing_lose_no_episode(game, constrained):
    def first_step(accumulation):
        model, passes = random_model(), []
        if accumulation > 1:
            recompute_activations(model)
        objective = objective_of(
            text_of(game) if game else audit_of(),
            model,
            accumulation=accumulation,
            constrained=constrained,
            entropy=0.5,
            free_entropy=0.5,
        )
        layer = model.model.layers[0].input_layernorm
        layer.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        learner = Learner(objective, objective.settings, Ranks(0, 1, torch.device("cpu")))
        objective.zero_grad = lambda: None  # which leaves the gradients in place
        for optimizer in learner.optimizers:
            optimizer.step = lambda: None
        figures = learner.step(0)
        return figures, parameters_to_vector(one.grad for one in model.parameters()), sum(passes)

    whole, pieces = first_step(1), first_step(3)
    torch.testing.assert_close(whole[:2], pieces[:2], atol=1e-4, rtol=1e-4)
    assert (whole[2], pieces[2]) == (1, 6)


@pytest.mark.parametrize("weights", [{}, {"kl": 0.3}])
def test_rows_whose_rewards_tie_take_no_pass_and_change_no_gradient(weights, monkeypatch):
    class HalfTied(Echo):
        def reset(self, seed):
            self.is_tied = seed % 2
            return super().reset(seed)

        def step(self, action):
            return super().step(action) | ({"reward": 1} if self.is_tied else {})

    objective = objective_of(text_of(HalfTied), **weights)
    objective.model.load_state_dict(random_model(seed=1).state_dict())  # away from any reference
    found, wanted, written = estimated_gradient(objective, 6), [], Sampler.written

    def of_all_rows(sampler, policy, is_wanted):
        wanted.append(is_wanted.sum())
        return written(sampler, policy, np.ones_like(is_wanted))

    monkeypatch.setattr(Sampler, "written", of_all_rows)
    torch.testing.assert_close(found, estimated_gradient(objective, 6), atol=1e-4, rtol=1e-4)
    assert wanted[0] == 6 if weights else 0 < wanted[0] < 6


def test_a_step_in_which_all_rewards_tie_has_a_gradient_of_zero():
    objective = objective_of(audit_of(), constrained=False)  # every action is invalid
    assert not estimated_gradient(objective, 2).any()


def test_invalid_actions_are_counted_and_penalised():
    objective = objective_of(audit_of(), constrained=False, free_entropy=1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(objective.batch(0, range(3)))
    assert (loss.terms, loss.logged["valid_actions"], loss.logged["reward"]) == (12, 0, INVALID)
    assert gradient(objective.model, loss.penalty).norm() > 0  # raises if a weight was left out


@pytest.mark.parametrize(("game", "key"), [(Echo, "free_entropy"), (Recall, "entropy")])
def test_each_entropy_bonus_reaches_only_its_kind_of_action(game, key):
    def gradient_with(**weights):
        return estimated_gradient(objective_of(text_of(game), **weights), 2)

    without = gradient_with()
    for name in ("entropy", "free_entropy"):
        assert torch.equal(gradient_with(**{name: 0.5}), without) == (name != key)


def test_a_chat_model_gets_no_bonus_on_free_text_unless_it_is_asked_for():
    chat = ModelSettings(chat_model="some/model")
    assert ReinforceSettings(entropy=0.5).free_entropy_for(chat) == 0
    assert ReinforceSettings(entropy=0.5).free_entropy_for(ModelSettings()) == 0.5
    assert ReinforceSettings(entropy=0.5, free_entropy=0.1).free_entropy_for(chat) == 0.1


def test_a_run_that_lost_its_environment_resumes_to_the_same_bits(tmp_path):
    class Failing(Recall):
        fails_at = None

        def step(self, action):
            if len(steps) == Failing.fails_at:
                raise KilnlineError("gone")
            return super().step(action)

    def run(name):
        steps.clear()
        objective = objective_of(text_of(Failing), kl=0.1, entropy=0.3)
        objective.register_forward_pre_hook(lambda *_: steps.append(1))
        history = train(objective, objective.settings, EVERY_STEP, tmp_path / name)
        return parameters_to_vector(objective.model.parameters()), history.train

    steps = []
    clean, Failing.fails_at = run("clean"), 3
    with pytest.raises(KilnlineError, match="gone"):
        run("broken")
    resumed = run("broken")
    assert len(steps) == 2
    assert torch.equal(resumed[0], clean[0]) and resumed[1] == clean[1]
    assert clean[1][0]["kl"] == 0 != clean[1][-1]["kl"]


def test_divergence_is_reported_by_the_engine(tmp_path):
    objective = objective_of(audit_of())
    objective.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(KilnlineError, match="not finite at step 1"):
        train(objective, objective.settings, EVERY_STEP, tmp_path / "run")


def test_special_tokens_in_a_question_stay_text():
    asked = prompt_of(training_cases(1)[0], [["Is <eos> the end?", "<bos><pad>"]])
    [prompt] = ChatEncoder(audit_tokenizer()).prompts([asked])
    assert [token for token in prompt if token < 3] == [1]


def test_a_template_without_a_system_role_still_gets_the_instruction():
    tokenizer = copy.deepcopy(audit_tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.content }}<pad>{% endfor %}"
    )
    encoder = ChatEncoder(tokenizer)
    assert tokenizer.decode(encoder.prompts(training_prompts(1))[0]).startswith(SYSTEM)
    assert encoder.end == tokenizer.pad_token_id


def test_a_prompt_past_the_context_is_refused():
    with pytest.raises(KilnlineError, match="the model reads 32"):
        policy_of(random_model(max_position_embeddings=32)).decide(training_prompts(1))
