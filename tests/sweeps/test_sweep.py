"""`sweep` runs every combination once, labels the outputs and rejects invalid grids."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.experiments import AffineExperiment, Coefficients

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.run import sweep_locally


@given(st.integers(1, 7), st.integers(1, 3), st.integers(1, 9), st.sampled_from(["cores", "wide"]))
def test_each_run_is_stored_at_its_grid_index(offset_count, slope_count, chunk_size, layout):
    grid = {
        "offset": 10.0 * np.arange(offset_count),
        "coefficients.slope": np.arange(slope_count) + 1.0,
    }
    runs = jp.sweep(AffineExperiment(), grid, seeds=[9, 4], chunk_size=chunk_size, layout=layout)
    assert runs["y"].dims == ("offset", "slope", "seed", "x")
    assert (runs["y"] == runs["slope"] * runs["x"] + runs["offset"]).all()
    for seed in (9, 4):
        assert (
            runs["noise"].sel(seed=seed) == float(jax.random.uniform(jax.random.key(seed)))
        ).all()


def test_zipped_fields_allow_unequal_run_counts_per_seed():
    seeds = [3, 3, 3, 3, 3, 8, 1, 8]
    runs = jp.sweep(AffineExperiment(), {("offset", "seed"): (np.arange(8.0), seeds)})
    assert_array_equal(runs["y"][:, 0], np.arange(8))
    assert_array_equal(runs["noise"], [jax.random.uniform(jax.random.key(seed)) for seed in seeds])


def test_static_fields_labelled_specs_and_nested_overrides_are_swept():
    grid = {
        "length": [3, 1],
        "coefficients": {"flat": Coefficients(slope=0.0), "steep": Coefficients(slope=5.0)},
    }
    y = jp.sweep(AffineExperiment(), grid)["y"].squeeze("seed")
    assert_array_equal(y.sel(coefficients="steep"), [[0, 5, 10], [0, np.nan, np.nan]])
    overridden = jp.sweep(
        AffineExperiment(),
        {
            "coefficients.slope": [2.0, 3.0],
            "coefficients": [Coefficients(slope=7.0), Coefficients()],
        },
    )
    assert (overridden["y"].sel(x=1) == overridden["slope"]).all()


def test_models_of_different_sizes_are_aligned_by_label():
    models = {"reservoir": tabular.reservoir(), "walk": tabular.random_walk(4)}
    runs = jp.sweep(tabular.Optimum(mdp=models["walk"]), {"mdp": models}).squeeze("seed")
    for name, mdp in models.items():
        values = runs["value"].sel(mdp=name).dropna("state")
        assert tuple(values["state"].values) == mdp.states
        assert_allclose(values, tabular.solve(mdp).values)


def test_new_traced_values_do_not_recompile(compilations):
    attack = tabular.RandomBall(budget=1)
    trial = tabular.Trial(
        mdp=tabular.garnet(3, 2, 2), learner=tabular.QLearning(), attack=attack, num_steps=9
    )
    jp.sweep(trial, {"attack.budget": [1, 2]})
    assert len(compilations) == 1
    modified = trial.replace(
        mdp=tabular.garnet(3, 2, 2, 0.5, 1), learner=tabular.QLearning(restart_prob=0)
    )
    jp.sweep(modified, {"attack.budget": [0.5, 3]}, seeds=[77])
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"mdp.discont": [0.5]}}, "no field 'discont'; use one of 'discount'"),
        (
            {"grid": {"mdp.discount": [0.5, 1, 0.2]}},
            "discount 1 requires every policy to terminate",
        ),
        ({"grid": {"mdp.discount": 0.5}}, "give a list"),
        ({"grid": {"mdp.discount": []}}, "at least one value"),
        ({"grid": {"mdp.start": [[1, 0, 0], [1, 1, 0], [0, 1, 0]]}}, "must sum to 1"),
        ({"grid": {("mdp.discount", "seed"): ([0.1, 0.2], [1])}}, "as many values"),
        ({"grid": [0.5, 0.9]}, "grid must be a dict"),
        ({"grid": {3: [0.5]}}, "must be a field path"),
        ({"grid": {("mdp.discount", "seed"): 0.5}}, "needs 2 lists"),
        ({"grid": {"mdp.discount": [0.5, None]}}, "discount of MDP is not optional"),
        ({"grid": {"mdp.discount": {1: 0.5, "1": 0.9}}}, "labels must differ as text"),
        ({"grid": {"mdp.discount": {"a\0": 0.5}}}, "without NUL"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [-1]}, "seed must be"),
        ({"seeds": 10**9}, "at most"),
        ({"outputs": ["Q"]}, "no output 'Q'"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(jp.InputError, match=message):
        jp.sweep(tabular.Optimum(mdp=tabular.reservoir()), **arguments)


def test_tuple_and_none_labels_become_text(tmp_path):
    jp.sweep(AffineExperiment(), {"offset": {(64, 64): 1.0, None: 2.0, 3: 5.0}}, out=tmp_path)
    outputs = jp.load(tmp_path)["y"].sel(seed=0, x=0)
    assert outputs.to_series().to_dict() == {"(64, 64)": 1, "None": 2, "3": 5}


def test_field_derived_from_a_swept_field_raises():
    class Derived(AffineExperiment):
        def __post_init__(self):
            object.__setattr__(self, "coefficients", Coefficients(slope=self.offset))

    with pytest.raises(jp.InputError, match="changes another"):
        jp.sweep(Derived(), {"offset": [1.0, 2.0]})


def test_progress_bar_is_written_to_stderr(capsys):
    jp.sweep(AffineExperiment(), seeds=5, progress=True)
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "5/5" in stderr


def test_tabular_sweep_imports_no_deep_or_plotting_library_and_changes_no_jax_option():
    script = """
import sys
import jaxrl_poison.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
import jaxrl_poison as jp
from jaxrl_poison import tabular
jp.sweep(tabular.Optimum(mdp=tabular.reservoir()))
assert before.items() <= jax.config.values.items()
assert not {"flax", "gymnax", "matplotlib"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("run", 1.0, "AffineExperiment.run must return a dict of arrays, got float"),
        ("dims", {"y": ("x", "z")}, r"AffineExperiment.dims gives .* 'y' of shape \(2,\)"),
        ("coords", {"x": [1, 2, 3]}, "AffineExperiment.coords has 3 labels for 'x'"),
    ],
)
def test_hook_result_with_the_wrong_shape_raises(hook, result, message, monkeypatch):
    monkeypatch.setattr(AffineExperiment, hook, lambda *arguments: result)
    with pytest.raises(jp.InputError, match=message):
        jp.sweep(AffineExperiment())


def test_local_sweep_compiles_once_for_all_run_counts_and_values(compilations):
    trial = AffineExperiment(length=5)
    for index, offsets in enumerate([[4.0], [1.0, 1.0], [1.0, 2.0, 3.0, 4.0, 5.0]]):
        compilations.clear()
        outputs = sweep_locally(trial, {"offset": offsets})
        assert_array_equal(outputs["y"], np.add.outer(offsets, np.arange(5)))
        assert index == 0 or not compilations
