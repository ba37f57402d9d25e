"""Unavailable pairs, and the renormalisation of rounded probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.model_inputs import COST_HEADER, HEADER, load_csv, load_npz

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_infinite_payoff_marks_pair_unavailable():
    rows = "a,x,a,0.5,4\na,x,b,0.5,4\na,y,b,1,9\nb,x,b,1,-1\nb,y,b,1,-Inf\n"
    p, reward = (
        np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]]),
        np.array([[4, 9], [-1, -np.inf]]),
    )
    arguments = {"p": p, "discount": 0.95, "layout": "sas"}
    models = [
        load_csv(HEADER + rows, discount=0.95),
        load_npz(reward=reward, **arguments),
        tabular.MDP.from_arrays(cost=-reward, **arguments),
        tabular.MDP.from_arrays(reward=np.repeat(reward[..., None], 2, -1), **arguments),
    ]
    for mdp in models:
        assert mdp.available.tolist() == [[True, True], [True, False]]
        assert_allclose(tabular.solve(mdp).values, [10 * mdp.sign, 20 * mdp.sign])


def test_infinite_payoff_counts_only_on_possible_outcomes():
    mdp = load_csv(HEADER + "a,x,a,1,1\na,x,a,0,-inf\na,y,a,0.9,5\na,y,a,0.1,-inf\n")
    assert mdp.available.tolist() == [[True, False]]
    absorbing = HEADER + "a,x,b,1,1\nb,x,b,1,0\nb,y,b,1,-inf\n"
    assert load_csv(absorbing, terminal="b").terminal.tolist() == [False, True]
    with pytest.raises(jp.InputError, match="would be dropped"):
        load_csv(absorbing.replace("b,x,b,1,0\n", ""), terminal="b")
    with pytest.raises(jp.InputError, match="the reward is inf"):
        load_csv(HEADER + "a,x,a,1,inf\n")
    with pytest.raises(jp.InputError, match="every action of state 'b' has the reward -inf"):
        load_csv(HEADER + "a,x,b,1,0\nb,x,b,1,-inf\n")


def test_repeated_successors_with_rounded_probabilities_are_renormalised():
    mdp = load_csv(COST_HEADER + "a,x,a,0.333,0\na,x,a,0.333,3\na,x,a,0.333,6\n", discount=0.5)
    assert_allclose(mdp.probability, 1 / 3)
    assert_allclose(tabular.solve(mdp).values, 6)


@pytest.mark.parametrize(
    ("cells", "is_rounded"),
    [
        ("0.33 0.33 0.33", True),
        ("0.17 0.17 0.17 0.17 0.17 0.17", True),
        ("0.333 0.333 0.333", True),
        ("0.333333 0.666666 1.23457e-07", True),
        ("0.33333334 0.33333334 0.33333334", True),
        ("0.996", False),
        ("0.9999999", False),
        ("1 0.004", False),
        ("0.330 0.330 0.330", False),
        ("0.3 0.3 0.3", False),
        ("0.5 0.49", False),
        ("0.99 0.007", False),
        ("0.99 0 0 0", False),
        ("0.05 " * 19, False),
    ],
)
def test_probabilities_are_renormalised_only_if_rounded(cells, is_rounded):
    text = HEADER + "".join(f"a,x,a,{cell},0\n" for cell in cells.split())
    if is_rounded:
        probability = np.array(cells.split(), float)
        assert_allclose(load_csv(text).probability[0, 0], probability / probability.sum())
    else:
        with pytest.raises(jp.InputError, match=r"row 2 .* probabilities sum to"):
            load_csv(text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_array_probabilities_are_renormalised_only_if_rounded(dtype):
    def build_model(p):
        p = np.broadcast_to(np.asarray(p, dtype), (len(p[0]), *np.shape(p)))
        return tabular.MDP.from_arrays(p, cost=np.zeros(len(p)), discount=0.9, layout="sas")

    weights = np.random.default_rng(0).exponential(size=(200, 30)).astype(np.float32)
    assert_allclose(build_model(weights / weights.sum(-1, keepdims=True)).probability.sum(-1), 1)
    assert_allclose(build_model([[0.33] * 3]).probability, 1 / 3)
    for row in ([0.996, 0], [1, 0.004], [0.5, 0.49999]):
        with pytest.raises(jp.InputError, match="probabilities sum to"):
            build_model([row])
