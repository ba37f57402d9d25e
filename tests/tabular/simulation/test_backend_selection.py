"""Backend selection, its record in results, fallbacks, and the isolation of JAX's internals."""

import re
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.optimisation import use_default_optimisation

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison._runtime import internals
from jaxrl_poison._runtime.backends import (
    BackendFallbackWarning,
    find_backends,
    get_backend,
    merge_backend_attributes,
    use_backend,
)
from jaxrl_poison.deep.rng import derive_keys, make_philox_key
from jaxrl_poison.tabular.environment.simulator import StaticOptions
from jaxrl_poison.tabular.simulation.hints import infer_static_options

requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU")

TRIAL = tabular.Trial(
    mdp=tabular.reservoir(),
    learner=tabular.QLearning(),
    attack=tabular.RandomBall(budget=1),
    num_steps=203,
    num_records=2,
)
GRID = {"attack.budget": np.linspace(0, 1, 24)}


class ScatterQ(tabular.QLearning):
    def update(self, q, step, world):
        return q.at[step.state, step.action].set(self.revised(q, step, world))


class GreedySetup:
    def prepare(self, mdp):
        return super().prepare(mdp)._replace(explore_prob=0.1)


class GreedyQ(tabular.QLearning):
    def prepare(self, mdp):
        return super().prepare(mdp)._replace(explore_prob=0.1)


def draw_deep_samples():
    """Returns samples from the deep half's generator, and the lowered program."""
    draw = jax.jit(
        lambda key: jax.random.bits(derive_keys(make_philox_key(key), 3, 2)[1], (4,), jnp.uint32)
    )
    return draw(jax.random.key(0)), draw.lower(jax.random.key(0))


@requires_cpu
@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        (tabular.QLearning(), "cpu-loop, shared-trajectory"),
        (tabular.TDLambda(), "cpu-loop, shared-trajectory, superposition"),
    ],
)
def test_fast_paths_are_recorded_and_equal_the_reference(learner, expected):
    trial = TRIAL.replace(learner=learner)
    fast = jp.sweep(trial, GRID)
    with jp.use_backend("reference"):
        reference = jp.sweep(trial, GRID)
    assert (fast.attrs["backend"], reference.attrs["backend"]) == (expected, "reference")
    assert jp.sweep(trial, GRID).attrs["backend"] == expected
    xr.testing.assert_allclose(fast, reference, rtol=1e-4, atol=1e-4)


def test_reference_ignores_false_static_options(float64):
    trial = TRIAL.replace(learner=tabular.QLearning(explore_prob=0.1))
    with use_backend("reference"):
        programs = [
            str(
                jax.make_jaxpr(lambda key, options=options: trial.run(key, options))(
                    jax.random.key(0)
                )
            )
            for options in (
                StaticOptions(),
                StaticOptions(open_loop=True, uniform=True, use_gpu_kernel=True),
            )
        ]
    assert programs[0] == programs[1] and "xla_cpu_small_call" not in programs[0]


@requires_cpu
@use_default_optimisation()
def test_xla_tag_compiles_the_loop_into_one_faster_call(monkeypatch, float64):
    arguments = TRIAL.replace(num_steps=200_000), jax.random.key(0)

    def measure_loop():
        lowered = jax.jit(lambda trial, key: trial.run(key)).lower(*arguments)
        # This pass adds the same tag to small loops, which would hide the effect of ours.
        compiled = lowered.compile({"xla_disable_hlo_passes": "small-while-loop-hoisting"})
        durations = []
        for _ in range(3):
            start = time.process_time()
            jax.block_until_ready(compiled(*arguments))
            durations.append(time.process_time() - start)
        return min(durations), re.search(r" call\(.*xla_cpu_small_call", compiled.as_text())

    tagged_seconds, tagged_call = measure_loop()
    monkeypatch.setitem(vars(internals), "set_xla_metadata", lambda leaves, **tags: leaves)
    untagged_seconds, untagged_call = measure_loop()
    # XLA could keep the call and still dispatch each operation, which only the CPU time reveals.
    assert tagged_call and not untagged_call
    assert 3 * tagged_seconds < untagged_seconds


@requires_cpu
def test_unsupported_primitive_falls_back_and_is_named():
    with pytest.warns(BackendFallbackWarning, match="the primitive scatter"):
        runs = jp.sweep(TRIAL.replace(learner=ScatterQ()))
    assert runs.attrs["backend"] == "xla-loop"
    assert runs.attrs["backend_fallback"] == "the CPU loop does not support the primitive scatter"


@requires_cpu
def test_reference_disables_the_deep_tag_and_draws_the_same_numbers():
    expected, tagged = draw_deep_samples()
    with use_backend("reference"):
        actual, plain = draw_deep_samples()
    assert "inlineable" in tagged.as_text() and "inlineable" not in plain.as_text()
    assert find_backends(tagged) == {("cpu-rng", "")} and not find_backends(plain)
    assert_array_equal(actual, expected)


@requires_cpu
def test_untested_jax_runs_without_internals_and_says_so(monkeypatch):
    expected_samples, expected_runs = draw_deep_samples()[0], jp.sweep(TRIAL, GRID)
    monkeypatch.setattr(internals, "TESTED_VERSIONS", ("0.0.1",))
    reason = f"jax {jax.__version__} is untested (tested: 0.0.1)"
    with pytest.raises(ImportError, match=re.escape(reason)):
        internals.set_xla_metadata  # noqa: B018
    samples, lowered = draw_deep_samples()
    assert_array_equal(samples, expected_samples)
    assert find_backends(lowered) == {("reference", reason)}
    # Another number of records, since the compiled program would be reused.
    with pytest.warns(BackendFallbackWarning, match=re.escape(reason)):
        runs = jp.sweep(TRIAL.replace(num_records=3), GRID)
    assert runs.attrs["backend"] == "shared-trajectory, xla-loop"
    assert_allclose(runs["q"], expected_runs["q"], rtol=1e-5)


def test_only_one_module_refers_to_jax_internals():
    unstable = r"(experimental|_src|extend|interpreters|core(?!\.Tracer))"  # Tracer is public.
    pattern = re.compile(rf"\bjax\.{unstable}\b|from jax import .*\b{unstable}\b|\bjaxlib\._[a-z]")
    paths = Path(jp.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["internals.py"]


def test_importing_the_package_loads_no_jax_internal():
    script = """
from jaxrl_poison._runtime import internals
internals.TESTED_VERSIONS = ()  # Any access now raises.
import jaxrl_poison.cli, jaxrl_poison.deep, jaxrl_poison.sweeps, jaxrl_poison.tabular
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_backend_comes_from_the_scope_then_the_environment(monkeypatch):
    monkeypatch.setenv("JAXRL_POISON_BACKEND", "reference")
    with use_backend("auto"):
        assert get_backend() == "auto"
    assert get_backend() == "reference"
    monkeypatch.setenv("JAXRL_POISON_BACKEND", "fast")
    with pytest.raises(jp.InputError, match=r"JAXRL_POISON_BACKEND must be one of .*got 'fast'"):
        get_backend()
    with pytest.raises(jp.InputError, match=r"backend must be .*got None"), use_backend(None):
        pass


def test_study_attributes_combine_those_of_its_sweeps():
    sweeps = [
        {"backend": "xla"},
        {"backend": "cpu-loop, shared-trajectory"},
        {"backend": "cpu-loop, xla-loop", "backend_fallback": "b; a"},
    ]
    expected = {"backend": "cpu-loop, shared-trajectory, xla-loop", "backend_fallback": "a; b"}
    assert merge_backend_attributes(sweeps) == expected
    assert merge_backend_attributes(sweeps[:1]) == {"backend": "xla"}


def test_simulate_records_the_backend_of_its_flag(command):
    arguments = ("simulate", "--learner", "q", "--runs", 4, "--steps", 200, "--out", "run")
    command(*arguments, "--backend", "reference", "--json")
    assert jp.load("run").attrs["backend"] == "reference" and get_backend() == "auto"


def test_static_options_are_inherited_only_if_the_trajectory_is_not_overridden():
    class Grandchild(GreedyQ): ...

    class MixedIn(GreedySetup, tabular.QLearning): ...

    class MixedInLast(tabular.QLearning, GreedySetup): ...

    def get_options(learner):
        options = infer_static_options(learner, TRIAL.mdp, set())
        return options.open_loop, options.uniform

    for learner in (GreedyQ(), Grandchild(), MixedIn(), MixedInLast()):
        assert get_options(learner) == (False, False)
    assert get_options(ScatterQ()) == (True, True)


def test_user_rule_for_one_run_shares_a_trajectory_if_its_own_class_declares_it():
    class ClippedQ(tabular.QLearning):
        broadcasts = True

        def revised(self, q, step, world):
            return jnp.minimum(super().revised(q, step, world), q.max() + 0.1)

    class Subclass(ClippedQ): ...

    shared, separate = (
        jp.sweep(TRIAL.replace(learner=learner), GRID) for learner in (ClippedQ(), Subclass())
    )
    assert "shared-trajectory" in shared.attrs["backend"]
    assert "shared-trajectory" not in separate.attrs["backend"]
    xr.testing.assert_allclose(shared, separate)


def test_sweep_of_a_subclass_that_overrides_prepare_uses_its_setup():
    actual = jp.sweep(TRIAL.replace(learner=GreedyQ()))
    expected = jp.sweep(TRIAL.replace(learner=tabular.QLearning(explore_prob=0.1)))
    assert_array_equal(actual["visits"], expected["visits"])


def test_cpu_loop_accepts_a_trial_that_is_a_compile_time_constant(float64):
    trial = tabular.Trial(mdp=tabular.garnet(200), learner=tabular.QLearning(), num_steps=2000)
    outputs = jax.jit(lambda key: trial.run(key))(jax.random.key(0))
    assert outputs["status"] == jp.Status.OK and outputs["visits"].sum() == 2000
