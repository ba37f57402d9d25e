"""The arguments `terminal` and `terminal_payoff`."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.model_inputs import COST_HEADER, HALL, load_csv

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_termination_adds_no_attackable_absorbing_state():
    flagged = load_csv(COST_HEADER.strip() + ",terminal\na,x,end,1,3,TRUE\n")
    declared = load_csv(COST_HEADER + "a,x,end,1,3\nend,x,end,1,0\n", terminal=["end"])
    for mdp in (flagged, declared):
        assert mdp.start.tolist() == [1, 0]
        assert tabular.solve(mdp.falsified(np.ones((2, 1)))).values.tolist() == [4, 0]
    with pytest.raises(jp.InputError, match="the start 'end' is terminal"):
        load_csv(COST_HEADER + "a,x,end,1,3\n", terminal=["end"], start="end")


def test_terminal_payoffs_are_rejected_counted_once_or_dropped(command):
    Path("hall.csv").write_text(HALL)
    arguments = ("solve", "hall.csv", "--discount", 0.9, "--terminal", "pit,exit", "--json")
    message = command(*arguments, fails=True)
    assert "'pit: -1', 'exit: 1'" in message and "--terminal-payoff once" in message
    paid = command(*arguments, "--terminal-payoff", "once")
    assert paid["policy"][0] == "right"
    assert_allclose([*paid["values"], paid["start_value"]], [0.86, -1, 1, 0.86])
    assert_allclose(command(*arguments, "--terminal-payoff", "drop")["values"], [-0.04, 0, 0])


def test_terminal_payoff_by_state_with_zero_transition_rows():
    p = np.zeros((3, 2, 3))
    p[0, 0, 1] = p[0, 1, 2] = 1
    arrays = {"reward": [-0.04, -1, 1], "discount": 0.9, "layout": "sas", "terminal": [1, 2]}
    for available in (None, p.any(-1)):
        with pytest.raises(jp.InputError, match="would be dropped"):
            tabular.MDP.from_arrays(p, available=available, **arrays)
        mdp = tabular.MDP.from_arrays(p, available=available, terminal_payoff="once", **arrays)
        assert_allclose(tabular.solve(mdp).values, [0.86, -1, 1])
