"""Writing models as CSV, and reading features and weights."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.tabular.io.model_files import read_weights

SPECIAL_LABELS = st.sampled_from(
    ["NA", "=1+1", "'=x", "-1", "01", "1", "1.0", "a,b", '"', "é", "@", "a;b"]
)


@given(st.integers(0, 999), st.lists(SPECIAL_LABELS, min_size=5, max_size=5, unique=True))
def test_written_model_round_trips(seed, labels):
    mdp = reference_learners.make_irregular_model(seed, "reward").replace(states=tuple(labels))
    with tempfile.TemporaryDirectory() as directory:
        tabular.write_csv(mdp, path := Path(directory, "model.csv"))
        loaded = tabular.load_model(path, discount=0.9)
        assert not any(line.startswith(("=", "@")) for line in path.read_text("utf-8").split("\n"))
    rows = [loaded.get_state_index(label) for label in labels]
    columns = [loaded.get_action_index(label) for label in mdp.actions if label in loaded.actions]
    is_used = mdp.available.any(0)
    (p, payoff), (loaded_p, loaded_payoff) = (
        reference_learners.get_dense_arrays(mdp),
        reference_learners.get_dense_arrays(loaded),
    )
    assert (loaded_p[np.ix_(rows, columns, rows)] == p[:, is_used]).all()
    assert (loaded_payoff[np.ix_(rows, columns)] == payoff[:, is_used]).all()


@pytest.mark.parametrize("name", ["model.csv", "model.csv.gz"])
def test_whitespace_in_labels_round_trips(name):
    mdp = tabular.reservoir().replace(states=("a\rb", "a", " a"), actions=("x\r\n", "' x'"))
    tabular.write_csv(mdp, name)
    loaded = tabular.load_model(name, discount=0.8)
    assert (loaded.states, loaded.actions) == (mdp.states, mdp.actions)
    assert_allclose(loaded.mean_payoff, mdp.mean_payoff)


def test_write_csv_does_not_overwrite_different_content(tmp_path):
    tabular.write_csv(tabular.reservoir(), tmp_path / "model.csv")
    with pytest.raises(jp.InputError, match="exists with different content"):
        tabular.write_csv(tabular.gridworld(), tmp_path / "model.csv")


def test_features_and_weights_are_read_by_label():
    mdp, states = tabular.reservoir(), ["low", "high", "medium"]
    frame = pd.DataFrame({"state": states, "s": [1, 2, 3], "a": [True, False, True]})
    assert tabular.read_features(frame, mdp).tolist() == [[2, 0], [3, 1], [1, 1]]
    with pytest.raises(jp.InputError, match="row 0: the feature 's' is inf"):
        tabular.read_features(frame.assign(s=np.inf), mdp)
    weights = pd.DataFrame({"state": ["low"], "weight": 2})
    assert read_weights(weights.assign(note="x"), mdp).tolist() == [[1, 1], [1, 1], [2, 2]]
    for heading in ("actoin", "next_state"):
        with pytest.raises(jp.InputError, match=heading):
            read_weights(weights.assign(**{heading: "open"}), mdp)
