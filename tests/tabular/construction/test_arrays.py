"""Construction of models from dense and sparse arrays."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from support import reference_learners
from support.model_inputs import ARRAYS, load_npz

import jaxrl_poison as jp
from jaxrl_poison import tabular


def test_array_layouts_sparse_matrices_and_npz_agree(tmp_path):
    rng = np.random.default_rng(0)
    p, reward = rng.dirichlet(np.ones(3), (3, 3)), rng.normal(size=(3, 3, 3))
    np.savez(tmp_path / "model.npz", p=p, reward=reward, layout="sas", discount=0.9, start=1)
    ass_arguments = {"reward": reward.swapaxes(0, 1), "discount": 0.9, "layout": "ass"}
    models = [
        tabular.MDP.from_arrays(p, reward=reward, discount=0.9, layout="sas"),
        tabular.MDP.from_arrays(p.swapaxes(0, 1), **ass_arguments),
        tabular.MDP.from_arrays(
            [scipy.sparse.csr_array(p[:, a]) for a in range(3)], **ass_arguments
        ),
        tabular.load_model(tmp_path / "model.npz"),
    ]
    for mdp in models:
        assert_allclose(reference_learners.get_dense_arrays(mdp)[0], p)
        assert_allclose(mdp.mean_payoff, (p * reward).sum(-1))
    assert models[-1].start.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "ass"}, r"p must have shape \(actions, states, states\)"),
        ({"reward": np.zeros(3)}, "either cost or reward"),
        ({"cost": np.zeros((2, 3))}, "cost must have shape"),
        ({"p": np.zeros((3, 2, 3))}, "state '0', action '0' has no outcomes"),
        ({"states": "aab"}, "duplicate state labels: 'a'"),
        ({"start": [0.5, 0.1, 0.1]}, "must sum to 1"),
    ],
)
def test_inconsistent_arrays_are_rejected(changes, message):
    arguments = {
        "p": np.full((3, 2, 3), 1 / 3),
        "cost": np.zeros(3),
        "discount": 0.9,
        "layout": "sas",
    }
    with pytest.raises(jp.InputError, match=message):
        tabular.MDP.from_arrays(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminal": True}, "bool mask of shape"),
        ({"terminal": [True, False]}, "bool mask of shape"),
        ({"terminal": [0, 0, 1]}, "convert the mask to bool"),
        ({"start": True}, "no state at index True"),
        ({"start": ["a", "b", "c"]}, "start must"),
        ({"start": [0.5, 0.496, 0]}, "must sum to 1"),
        ({"states": 3}, "states must be a list of 3 labels"),
        ({"states": ["a", "b\0c", "d"]}, "control character"),
        ({"actions": ["x", "\x1b[2J"]}, "control character"),
        ({"states": [b"\xff", b"a", b"b"]}, "not UTF-8"),
        ({"layout": ["sas", "ass"]}, "layout must be"),
        ({"discount": [0.9, 0.8]}, "discount must have shape"),
        ({"cost": "free"}, "cost must"),
        ({"p": 1.0}, "p must have shape"),
    ],
)
def test_malformed_arrays_are_rejected(changes, message):
    for load in (load_npz, tabular.MDP.from_arrays):
        with pytest.raises(jp.InputError, match=message):
            load(**ARRAYS | changes)
