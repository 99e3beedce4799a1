"""Verdicts over examples and seeds, and scaling laws, on scores whose truth is known."""

import itertools

import numpy as np
import pytest

from kilnline.compare.scores import OVERALL, compare_scores
from kilnline.core.errors import KilnlineError
from kilnline.scoring import bootstrap
from kilnline.scoring.evaluation import Evaluation, Headline, Item
from kilnline.scoring.scaling import Point, fit_law
from kilnline.scoring.seeds import seed_margin, student_quantile


def evaluation(values, lower_is_better=True):
    """`values` has a row for each group."""
    items = [
        Item(f"{group}-{at}", f"type {group}", value)
        for group, row in enumerate(values)
        for at, value in enumerate(row)
    ]
    headline = Headline("error", float(np.mean(values)), lower_is_better)
    return Evaluation(headline, "", [], [], "error", items)


def verdict(a, b, **options):
    return compare_scores(a, b, **options).deltas[0].verdict


@pytest.fixture
def quick_bootstrap(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)


@pytest.mark.parametrize("shape", [(1, 200), (30, 1), (10, 2)])
def test_pairing_finds_a_shift_far_below_the_spread(shape, quick_bootstrap):
    rng = np.random.default_rng(0)
    a = rng.normal(0, 10, shape)
    b = a - 0.1 + rng.normal(0, 0.05, shape)
    old, shuffled = [evaluation(a)] * 2, evaluation(b)
    shuffled.items.reverse()
    assert verdict(old, [shuffled] * 2) == "better"
    assert verdict(old, [evaluation(b, False)] * 2) == "worse"
    assert verdict(old, old) == "same"
    assert verdict(old[:1], [shuffled]) == verdict(old, [shuffled]) == "unproven"
    assert verdict(old, [shuffled] * 2, only_seeds=True) == "luck of the seed"


def test_noise_of_examples_alone_is_seldom_called_a_difference(quick_bootstrap):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200, 4))
    deltas = compare_scores([evaluation(a)], [evaluation(b)]).deltas
    assert deltas[0].group == OVERALL
    alarms = sum(delta.verdict != "within noise" for delta in deltas[1:])
    assert 2 <= alarms <= 18  # 10 are expected
    assert verdict([evaluation(a[:1, :3])], [evaluation(b[:1, :3])]) == "too few pairs"


def trained(rng, seeds, effect=0.0, luck=1.0, taste=0.3):
    """A seed moves all of a run's scores by `luck`, and a setting each example's by `taste`."""
    examples = 10.0 * np.arange(30) + effect + rng.normal(0, taste, 30)
    return [evaluation([examples + rng.normal(0, luck) + rng.normal(0, 0.3, 30)]) for _ in seeds]


def share(trials, outcome):
    rng = np.random.default_rng(0)
    return np.mean([outcome(rng) for _ in range(trials)])


@pytest.mark.parametrize(
    ("a", "b", "luck", "taste"),
    [(2, 2, 1, 0.3), (3, 3, 1, 0.3), (3, 6, 0.2, 0.3), (5, 5, 1, 3), (5, 5, 1, 20)],
)
@pytest.mark.slow
def test_equally_good_settings_are_seldom_called_different(a, b, luck, taste, quick_bootstrap):
    def alarm(rng):
        sides = trained(rng, range(a), taste=taste), trained(rng, range(b), 0, luck, taste)
        return verdict(*sides) != "within noise"

    assert 0.01 <= share(300, alarm) <= 0.08  # 5% are promised


def test_examples_alone_would_take_most_pairs_of_seeds_for_a_difference(quick_bootstrap):
    def outcome(rng):
        found = verdict(trained(rng, [0]), trained(rng, [1]))
        assert found in ("unproven", "within noise")
        return found == "unproven"

    assert share(100, outcome) > 0.7


@pytest.mark.parametrize(("seeds", "effect", "power"), [(3, 4, 0.85), (5, 2.5, 0.85)])
def test_a_real_effect_is_found(seeds, effect, power, quick_bootstrap):
    def found(rng):
        said = verdict(trained(rng, range(seeds)), trained(rng, range(seeds), -effect))
        assert said != "worse"
        return said == "better"

    assert share(200, found) >= power


@pytest.mark.slow
def test_the_best_of_many_equal_settings_is_seldom_called_better(quick_bootstrap):
    def alarms(rng):
        base, *tried = (trained(rng, range(4)) for _ in range(13))
        best = min(tried, key=lambda side: sum(one.headline.value for one in side))
        return [verdict(base, best, comparisons=count) == "better" for count in (12, 1)]

    rng = np.random.default_rng(0)
    allowed_for, ignored = np.mean([alarms(rng) for _ in range(150)], axis=0)
    assert allowed_for <= 0.05 < 0.1 < ignored


def test_quantiles_and_margins_are_those_of_the_tables():
    for degrees, quantile in ((1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (1e6, 1.960)):
        assert student_quantile(degrees) == pytest.approx(quantile, abs=1e-3)
    assert student_quantile(10, comparisons=5) == pytest.approx(3.169, abs=1e-3)
    assert seed_margin([1, 2, 3], [5, 6, 7]) == pytest.approx(2.776 * (2 / 3) ** 0.5, abs=1e-3)
    assert seed_margin([1, 2, 3], [4, 4]) == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert seed_margin([1, 1], [2, 2]) == 0


def true_loss(weights, tokens, a=406.4):
    return 1.69 + a / weights**0.34 + 410.7 / tokens**0.28


def runs(rng=None, a=406.4, sizes=(1e6, 3e6, 1e7, 3e7), lengths=(2e7, 6e7, 2e8, 6e8)):
    return [
        Point(n, d, 6 * n * d, true_loss(n, d, a) * (1 + (rng.normal(0, 0.003) if rng else 0)))
        for n, d in itertools.product(sizes, lengths)
    ]


def best_size(flops):
    sizes = np.geomspace(1e5, 1e10, 20_000)
    return sizes[true_loss(sizes, flops / 6 / sizes).argmin()]


def test_a_law_without_noise_is_recovered_with_its_best_size():
    law = fit_law(runs(), refits=10)
    constants = [one.value for one in law.constants.values()]
    assert constants == pytest.approx([1.69, 406.4, 410.7, 0.34, 0.28], rel=0.02)
    plan = law.plan(1e18)
    assert plan.weights.value == pytest.approx(best_size(1e18), rel=0.01)
    assert 6 * plan.weights.value * plan.tokens.value == pytest.approx(1e18)


@pytest.mark.slow
def test_a_laws_intervals_cover_a_larger_run_and_the_best_size():
    rng, hits, widths = np.random.default_rng(0), [], []
    for _ in range(40):
        law = fit_law(runs(rng), refits=80)
        loss, size = law.predict(6e7, 1.2e9), law.plan(4e17).weights
        measured = true_loss(6e7, 1.2e9) * (1 + rng.normal(0, 0.003))
        hits.append([loss.low < measured < loss.high, size.low < best_size(4e17) < size.high])
        widths.append(loss.high / loss.low - 1)
    assert all(np.mean(hits, axis=0) >= 0.85) and np.median(widths) < 0.04


def test_few_noisy_runs_share_an_exponent_and_then_predict_a_long_run():
    rng, errors, shared = np.random.default_rng(0), [], []

    def loss(weights, tokens):
        return 1.6 + 15 / weights**0.32 + 27 / tokens**0.32

    for _ in range(40):
        grid = itertools.product((6e4, 12e4, 24e4), (2e5, 4e5, 8e5))
        law = fit_law([Point(n, d, n * d, loss(n, d) * rng.normal(1, 0.006)) for n, d in grid], 2)
        shared.append(law.constants["alpha"].value == law.constants["beta"].value)
        errors.append(abs(law.predict(1e5, 8e6).value / loss(1e5, 8e6) - 1))
    assert np.mean(shared) >= 0.85 and np.median(errors) < 0.03


def test_a_law_names_no_size_if_size_does_not_help_and_needs_enough_runs():
    assert not fit_law(runs(a=-20), refits=10).has_best_size
    with pytest.raises(KilnlineError, match="These runs have 2, 4 and 8"):
        fit_law(runs(sizes=(1e6, 1e7)))
