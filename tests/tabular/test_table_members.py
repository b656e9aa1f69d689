"""The members beside the networks, against scikit-learn, finite differences and the laws behind the data."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits

import schuss
from schuss.tabular import TabularRegressor
from schuss.tabular.features import GAP, squashed
from schuss.tabular.members import families, kernel, linear, trees, weighing
from schuss.tabular.members.blend import Blend
from schuss.tabular.members.member import Sample
from schuss.tabular.members.sampling import Dealt, sampled
from schuss.tabular.network import Design

RANDOM = np.random.default_rng(0)
NUMBERS, CODES = RANDOM.normal(size=(300, 2)), RANDOM.integers(1, 4, 300)
X = np.column_stack([squashed(schuss.from_numpy(NUMBERS)).numpy(), CODES]).astype(np.float32)
LINE = NUMBERS @ [1, -0.5] + (CODES == 2)
DESIGN = Design(2, 2, [4], 1, 8, 16, 32, [96], 0.0)


def sample_of(goals, family, x=X, weights=1.0):
    rows = np.arange(len(x))
    shares = np.array([rows % 2 != fold for fold in range(3)]) * weights
    return Sample(x, 2, np.atleast_2d(goals), family, shares, rows % 2, rows, shares[-1], 0.3, np.inf)


def scores(fitted, x=X):
    return fitted.member(schuss.from_numpy(x)).numpy()


@pytest.mark.parametrize(
    "family", [families.Gaussian(), families.Bernoulli(), families.Multinomial(), families.Tweedie(1.4)]
)
def test_a_family_descends_its_loss(family):
    points, direction = RANDOM.normal(size=(2, 3, 5))
    goals = np.eye(3)[:, [0, 1, 2, 1, 0]]
    rise = np.subtract(*(family.losses(points + step * direction, goals).sum() for step in (1e-6, -1e-6)))
    assert np.vdot(family.derivatives(points, goals).descent, direction) == pytest.approx(-rise / 2e-6)


@pytest.mark.parametrize("counts", [False, True])
def test_a_generalised_linear_model_is_scikit_learns(counts, monkeypatch):
    monkeypatch.setattr(linear, "_GLM_PENALTIES", [3.0])
    goals, weights = RANDOM.poisson(np.exp(LINE / 2)).clip(0, 99 if counts else 1), RANDOM.uniform(1, 2, 300)
    family = families.Tweedie(1) if counts else families.Bernoulli()
    fitted = linear.generalised(sample_of(goals * 1.0, family, weights=weights))
    terms = fitted.member.embed(schuss.from_numpy(X)).numpy()
    peer = PoissonRegressor(alpha=3 / weights.sum()) if counts else LogisticRegression(C=1 / 3)
    peer.fit(terms, goals, weights)
    np.testing.assert_allclose(scores(fitted)[:, 0], terms @ peer.coef_.ravel() + peer.intercept_, atol=0.05)


def test_the_gaussian_process_ascends_the_marginal_likelihood():
    matrix, goals, direction = NUMBERS[:20], LINE[:20, None], RANDOM.normal(size=5)

    def at(step):
        values = np.exp(step * direction)
        return kernel._Settings(values[:2], *values[2:])

    def likelihood(own):
        distances = np.linalg.norm((matrix[:, None] - matrix) * own.inverse_lengths, axis=2)
        covariance = own.curved * (1 + distances) * np.exp(-distances) + own.straight * matrix @ matrix.T
        return multivariate_normal(cov=covariance + own.noise * np.eye(20)).logpdf(goals[:, 0])

    slope = np.concatenate(kernel._ascent(matrix, goals, at(0))) @ direction
    assert slope == pytest.approx((likelihood(at(1e-5)) - likelihood(at(-1e-5))) / 2e-5, rel=1e-5)


def test_the_gaussian_process_learns_a_curve_and_keeps_no_row():
    curve = np.sin(2 * NUMBERS[:, 0]) + (CODES == 2)
    fitted = kernel.gaussian_process(sample_of(curve, families.Gaussian()), np.random.default_rng(0))
    assert np.std(scores(fitted)[:, 0] - curve) < np.std(fitted.held_scores - curve) < 0.15
    member = fitted.member
    rows = (member.embed(schuss.from_numpy(X)) * member.inverse_lengths).numpy()
    assert np.linalg.norm(rows[..., None] - member.points.numpy(), axis=1).min() > 1e-3


def test_trees_find_edges_and_gaps_and_are_smooth_for_reasons():
    x = np.where((np.arange(300) % 7 == 0)[:, None] & [False, True, False], np.float32(GAP), X)
    steps = 2.0 * ((x[:, 0] > 0.3) & (CODES == 2)) - (x[:, 1] == GAP)
    fitted = trees.boosted(sample_of(steps, families.Gaussian(), x), np.random.default_rng(0))
    assert np.abs(scores(fitted, x)[:, 0] - steps).mean() < 0.01
    smooth = fitted.member.respond(fitted.member.embed(schuss.from_numpy(x))).numpy()
    np.testing.assert_allclose(smooth, scores(fitted, x), atol=1e-5)

    arrays = {f"members.0.{name}": each for name, each in fitted.member.state_dict().items()}
    arrays |= Blend([], *schuss.ones(2, 1, 1).double(), schuss.zeros(1)).state_dict()
    assert Blend.restored(["boosted trees"], arrays, DESIGN).kinds == ["boosted trees"]
    with pytest.raises(ValueError, match="leaves are lost"):
        Blend.restored(["boosted trees"], arrays | {"members.0.leaves": fitted.member.leaves[:, :2]}, DESIGN)


@pytest.mark.parametrize("fit", [kernel.gaussian_process, trees.boosted, lambda own, _: linear.ridge(own)])
def test_held_scores_owe_nothing_to_their_own_goals(fit):
    noise = np.random.default_rng(1).normal(size=300)
    fitted = fit(sample_of(LINE + noise, families.Gaussian()), np.random.default_rng(0))
    assert np.corrcoef(fitted.held_scores[0] - LINE, noise)[0, 1] < 0.1


def test_weights_go_by_the_inverse_of_independent_errors():
    misses = RANDOM.normal(size=(20_000, 3)) * [1, 2, 30]
    assert weighing.shares_of(misses) == pytest.approx([0.8, 0.2, 0], abs=0.015)


def test_a_sample_of_a_large_table_keeps_the_folds_apart():
    hands = RANDOM.permutation(100_000).reshape(-1, 2)
    training, held = (Dealt(ids, ids[..., None], -ids) for ids in (hands, hands[:5000, ::-1]))
    rows = sampled(DESIGN, training, held, RANDOM)
    assert len(np.unique(rows.x)) == len(rows.x) == 30_000
    assert np.array_equal(rows.y[rows.held_rows], held.y.ravel())
    assert not rows.trains[rows.held_folds, rows.held_rows].any()
    assert rows.trains[1 - rows.held_folds, rows.held_rows].all()


def test_a_total_of_heavy_tailed_parts_holds_beyond_the_training_rows_with_any_threads():
    parts, predictions = np.random.default_rng(0).lognormal(0, 1.5, (300, 3)), []
    for threads in (1, 3):
        with threadpool_limits(threads):
            model = TabularRegressor(folds=2, max_epochs=2, random_state=0).fit(parts, parts.sum(axis=1))
            predictions.append(model.predict(2 * parts))
    np.testing.assert_allclose(predictions[0], 2 * parts.sum(axis=1), rtol=0.01, atol=0.01)
    assert np.array_equal(*predictions)


def test_one_question_singles_out_a_common_value_of_a_number():
    is_fee = np.arange(300) % 20 == 0
    x = np.where(is_fee[:, None] & [True, False, False], np.float32(0.25), X)
    questions = trees._questions(sample_of(LINE, families.Gaussian(), x))
    assert (trees._answers(x.T, questions, slice(None)) == is_fee).all(axis=1).sum() == 1


def test_sampled_rows_with_their_weights_keep_a_sum_in_proportion():
    random = np.random.default_rng(0)
    descent = random.exponential(size=(1, 20_000)) ** 2
    rows, weights = trees._informative_rows(descent, random)
    assert descent[0, rows].mean() > 3 * descent.mean()
    assert np.average(descent[0, rows], weights=weights) == pytest.approx(descent.mean(), rel=0.1)
