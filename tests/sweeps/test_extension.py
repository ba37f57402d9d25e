"""Extending a finished sweep computes only the new runs, and equals one larger sweep."""

import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support.experiments import AffineExperiment, Coefficients

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.execution import dataset_builder

ARRAYS = np.arange(400.0).reshape(200, 2)
SLOPES = [Coefficients(slope=slope) for slope in (1.0, 2.0, 3.0)]
EXTENSIONS = {
    "seeds": (({"offset": [1, 2]}, 3), ({"offset": [1, 2]}, 5)),
    "values in another order": (({"offset": [3, 1]}, [7, 2]), ({"offset": [1, 2, 3]}, [2, 7, 8])),
    "labels": (({"offset": {"a": 1}}, 1), ({"offset": {"b": 2, "a": 1}}, 1)),
    "output shapes": (({"length": [2]}, 2), ({"length": [3, 2, 1]}, 2)),
    "specs": (({"coefficients": SLOPES[1:]}, 1), ({"coefficients": SLOPES}, 1)),
    "arrays": (({"offset": ARRAYS[:100]}, 1), ({"offset": ARRAYS}, 1)),
    "zipped": (
        ({("offset", "seed"): ([1, 1], [4, 5])}, None),
        ({("offset", "seed"): ([1, 2, 1], [4, 4, 5])}, None),
    ),
}


@pytest.mark.parametrize(("small", "large"), EXTENSIONS.values(), ids=EXTENSIONS)
def test_extension_equals_one_larger_sweep(small, large, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_builder, "_MAX_BATCH_BYTES", 64)
    stored = jp.sweep(AffineExperiment(), *small, out=tmp_path)
    extended = jp.sweep(AffineExperiment(), *large, out=tmp_path)
    assert extended.attrs["local_runs"] == extended["noise"].size - stored["noise"].size
    xr.testing.assert_equal(extended, jp.sweep(AffineExperiment(), *large))
    xr.testing.assert_equal(jp.sweep(AffineExperiment(), *large, out=tmp_path), extended)
    assert [path.name for path in tmp_path.iterdir()] == ["results.nc"]


def test_extension_aligns_the_labels_of_built_in_models(tmp_path):
    models = {"reservoir": tabular.reservoir(), "garnet": tabular.garnet(4)}
    trial = tabular.Optimum(mdp=models["garnet"])
    jp.sweep(trial, {"mdp": {"garnet": models["garnet"]}}, out=tmp_path)
    xr.testing.assert_equal(
        jp.sweep(trial, {"mdp": models}, out=tmp_path), jp.sweep(trial, {"mdp": models})
    )


@pytest.mark.parametrize(
    ("trial", "grid", "message"),
    [
        (AffineExperiment(length=3), {"offset": {"a": 1, "b": 2}}, r"another 'trial\.length';"),
        (AffineExperiment(), {"offset": {"a": 5, "b": 2}}, r"another 'grid\.offset';"),
        (AffineExperiment(), {"offset": {"b": 2}}, r"another 'grid\.offset'"),
        (AffineExperiment(), {"offset": {"a": 1}, "length": [2]}, r"another 'grid\.length'"),
    ],
)
def test_other_changes_are_refused_and_lose_nothing(trial, grid, message, tmp_path):
    jp.sweep(AffineExperiment(), {"offset": {"a": 1}}, out=tmp_path)
    content = (tmp_path / "results.nc").read_bytes()
    with pytest.raises(jp.InputError, match=message):
        jp.sweep(trial, grid, out=tmp_path)
    assert (tmp_path / "results.nc").read_bytes() == content


def test_edited_user_code_is_not_mixed_with_stored_runs(tmp_path):
    constants = [1.0]

    class Constant(jp.Experiment):
        def run(self, key):
            return {"y": jnp.float32(constants[0])}

    jp.sweep(Constant(), seeds=2, out=tmp_path)
    constants[0] = 2.0
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(Constant(), seeds=3, out=tmp_path)


def test_killed_extension_keeps_the_stored_runs_and_resumes(tmp_path, capsys):
    from sweeps.execution.test_resumable import sweep_random_walk

    stored = sweep_random_walk(tmp_path, (1.0,))
    script = (
        "from sweeps.execution.test_resumable import shorten_intervals, sweep_random_walk;"
        f"shorten_intervals(); sweep_random_walk({str(tmp_path)!r})"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE
    ) as child:
        for _ in range(100):
            assert child.stdout.readline()
        child.kill()
    xr.testing.assert_equal(jp.load(tmp_path), stored)
    with pytest.raises(jp.InputError, match=r"unfinished extension .* keeps the finished"):
        sweep_random_walk(tmp_path, (1.0, 3.0))
    capsys.readouterr()
    extended = sweep_random_walk(tmp_path)
    assert 0 < capsys.readouterr().out.count("tick") < 200
    xr.testing.assert_equal(extended.isel(drift=[0]), stored)
    np.testing.assert_allclose(extended["position"].diff("drift"), 60, rtol=1e-5)
