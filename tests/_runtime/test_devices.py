"""Device selection, and lowering for accelerators that need not be present."""

import re

import jax
import numpy as np
import pytest

import jaxrl_poison as jp
from jaxrl_poison import deep, tabular
from jaxrl_poison._runtime.devices import get_devices

Q_TRIAL = tabular.Trial(
    mdp=tabular.reservoir(),
    learner=tabular.QLearning(),
    attack=tabular.RandomBall(budget=1),
    num_steps=500,
)
TD_TRIAL = Q_TRIAL.replace(learner=tabular.TDLambda(features=np.array([[1.0, 0], [1, 1], [1, 2]])))
TRIALS = {
    "Q": Q_TRIAL,
    "epsilon-greedy Q": Q_TRIAL.replace(learner=tabular.QLearning(explore_prob=0.1)),
    "TD": TD_TRIAL,
    "exact Q": Q_TRIAL.limit(),
    "exact TD": TD_TRIAL.limit(),
    "DQN": deep.Trial(
        env="Breakout-MinAtar",
        agent=deep.DQN(convolutions=[(4, 3, 1)], exploration="noisy"),
        attack=deep.PGD(budget=0.1),
        defence=deep.Radial(budget=0.1),
    ),
}


def test_float64_experiment_runs_on_the_cpu_of_a_tpu_host(monkeypatch):
    cpus, tpu = jax.local_devices(backend="cpu"), object()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend else [tpu])
    assert get_devices(float64=False) == (tpu,)
    results = jp.sweep(tabular.Optimum(mdp=tabular.reservoir()))
    assert results["value"].dtype == np.float64 and results.attrs["device"].startswith("cpu")
    assert results["value"].values[0, 0] == pytest.approx(-26.612903, abs=5e-7)


@pytest.mark.parametrize("name", TRIALS)
def test_trial_lowers_for_cuda_and_tpu_at_highest_precision(name):
    trial = TRIALS[name]
    options = dict(trial.plan({"attack.budget"}, wide=True).options)

    def run(budget):
        attack = trial.attack.replace(budget=budget)
        return trial.replace(attack=attack).run(jax.random.key(0), **options)

    with jax.enable_x64(trial.float64):
        exported = jax.export.export(jax.jit(jax.vmap(run)), platforms=("cuda", "tpu"))(np.ones(4))
    text = exported.mlir_module()
    float32_products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32>.*", text)
    assert bool(float32_products) == (name == "DQN")
    assert all("HIGHEST" in line for line in float32_products)
    assert "lapack" not in text and "xla_cpu_small_call" not in text
