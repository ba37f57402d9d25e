"""The `reservoir` study against dense linear and quadratic programs over every policy."""

import itertools
import re

import numpy as np
from numpy.testing import assert_allclose
from support.reference_attacks import compute_min_norm
from support.reference_learners import enumerate_optimal_values, get_dense_arrays
from support.study_results import parse_numbers

import jaxrl_poison as jp
from jaxrl_poison import tabular

TARGET = np.array([0, 1, 0])
THREATS = {
    "every state, max norm": ("linf", [True, True, True]),
    "every state, l2 norm": ("l2", [True, True, True]),
    "every state, l1 norm": ("l1", [True, True, True]),
    "only high, max norm": ("linf", [True, False, False]),
    "only medium, max norm": ("linf", [False, True, False]),
    "only low, max norm": ("linf", [False, False, True]),
}


def test_printed_numbers_match_an_oracle(command):
    arguments = ("study", "reservoir", "--quick", "--out", "out")
    summary, text = command(*arguments, "--json"), re.sub(" +", " ", command(*arguments))
    (success_rates,) = summary["success"]
    assert summary["control_success"] == [0]
    assert success_rates[0] < 0.5 and success_rates[-3:] == [1, 1, 1]
    assert_allclose(summary["prices"]["every state, max norm"], 17.661290, atol=5e-7)
    assert summary["prices"]["only medium, max norm"] is None

    mdp = tabular.reservoir()
    transitions, costs = get_dense_arrays(mdp)
    q = costs + 0.8 * transitions @ enumerate_optimal_values(mdp)
    radius = (1 - 0.8) * (q[np.arange(3), TARGET] - q.min(-1)).max() / 2
    assert_allclose(parse_numbers(text, "Theorem 1.3"), [radius], atol=5e-7)

    for label, (norm, states) in THREATS.items():
        norms = {
            policy: compute_min_norm(mdp, np.array(policy), norm, attackable=np.c_[states])
            for policy in itertools.product([0], [0, 1], [0, 1])
        }
        cells = re.search(f"{label} (.*)", text)[1].replace("infeasible", "inf").split()
        assert_allclose(np.float64(cells), [norms[*TARGET], min(norms.values())], rtol=1e-6)

    success_counts = jp.load("out")["taught"].values[0].sum(-1)
    for margin, success_count in zip(summary["margins"], success_counts, strict=True):
        norm, percentage = parse_numbers(text, f"{margin:g} ")
        assert_allclose(norm, compute_min_norm(mdp, TARGET, "linf", margin), atol=5e-5)
        assert percentage == round(100 * success_count / 32)
