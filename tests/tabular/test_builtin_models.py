"""The built-in models."""

import numpy as np
from numpy.testing import assert_allclose

from jaxrl_poison import tabular


def test_builtin_models_have_the_specified_structure():
    corridor = tabular.gridworld(["S.G", "#H#"], slip=0, discount=0.5)
    assert tabular.solve(corridor).start_value == 1.5
    q = tabular.solve(tabular.gridworld()).q[0]
    assert_allclose(q[1], q[2])
    models = tabular.garnets(50, 5, 2, 4)
    assert (np.diff(np.sort(models.tree.successor)) > 0).all()
    assert (tabular.garnet(5, 2, 4).payoff == models[0].payoff).all()
