"""No edit to user code, library code or the grid returns old results, from disk or from memory."""

import json
import shutil
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from support.experiments import record_chunks

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison.sweeps.execution import compilation
from jaxrl_poison.sweeps.identity import user_code
from jaxrl_poison.sweeps.storage import metadata

# Each case is module-level code, the body of `run`, and an edit. The output is 2 before the edit
# and 3 after it. The class is defined once, as in a notebook.
EDITS = {
    "global": ("X = 2.", "X", "X = 3."),
    "module function": ("module.f = lambda: 2.", "module.f()", "module.f = lambda: 3."),
    "module constant": ("module.X = 2.", "module.X", "module.X = 3."),
    "jit helper": ("f = jax.jit(lambda: 2.)", "f()", "f = jax.jit(lambda: 3.)"),
    "global of a jit helper": ("X = 2.; f = jax.jit(lambda: X)", "f()", "X = 3."),
    "global of a scan body": (
        "X = 2.; f = lambda carry, _: (carry + X, None)",
        "jax.lax.scan(f, 0., length=1)[0]",
        "X = 3.",
    ),
    "global of a cond branch": (
        "X = 2.; f = lambda: X",
        "jax.lax.cond(self.x < 5, f, f)",
        "X = 3.",
    ),
    "global of a checkpoint": ("X = 2.; f = jax.checkpoint(lambda x: x + X)", "f(0.)", "X = 3."),
    "global of a custom gradient": (
        "X = 2.; f = jax.custom_vjp(lambda x: x)\n"
        "f.defvjp(lambda x: (x, None), lambda _, g: (g * X,))",
        "jax.grad(f)(self.x)",
        "X = 3.",
    ),
    "class constant": ("class C: X = 2.", "C.X", "C.X = 3."),
    "keyword-only default": ("f = lambda *, x=2.: x", "f()", "f.__kwdefaults__['x'] = 3."),
    "partial": ("f = partial(float, 2)", "f()", "f = partial(float, 3)"),
    "dataclass": ("c = make_dataclass('C', ['x'])(2.)", "c.x", "c.x = 3."),
    "bound method": ("items = [2.]; f = items.__getitem__", "f(0)", "items[0] = 3."),
    "optax schedule": (
        "f = optax.linear_schedule(2., 0., 9)",
        "f(0)",
        "f = optax.linear_schedule(3., 0., 9)",
    ),
    "one entry of a large array": (
        "X = np.full(50_000, 2., np.float32)",
        "jnp.asarray(X).max()",
        "X[31_234] = 3",
    ),
    "device array": ("X = jnp.full(999, 2.)", "X.max()", "X = X.at[500].set(3)"),
}


def define_experiment(setup, expression, members=""):
    namespace = {"__name__": "notebook", "module": types.ModuleType("module")}
    namespace |= {"jax": jax, "jnp": jnp, "np": np, "jp": jp, "optax": optax}
    exec("from dataclasses import make_dataclass; from functools import partial", namespace)
    exec(setup, namespace)
    run = f"def run(self, key, **options): return {{'y': jnp.float32({expression})}}"
    exec(f"class Custom(jp.Experiment):\n x: float = 0.\n {run}\n {members}", namespace)
    return namespace


def sweep_outputs(trial, grid=None, **options):
    return np.unique(jp.sweep(trial, grid, **options)["y"]).tolist()


def assert_edit_is_detected(namespace, edit, directory, grid=None):
    trial = namespace["Custom"]()
    first = jp.sweep(trial, grid, out=directory)
    assert (first["y"] == 2).all()
    assert jp.sweep(trial, grid, out=directory).attrs["run_seconds"] == first.attrs["run_seconds"]
    exec(edit, namespace)
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(trial, grid, out=directory)
    assert sweep_outputs(trial, grid) == [3]
    assert sweep_outputs(trial, grid, out=directory, overwrite=True) == [3]


@pytest.mark.parametrize("case", EDITS)
def test_edit_to_traced_code_is_detected(case, tmp_path):
    setup, expression, edit = EDITS[case]
    assert_edit_is_detected(define_experiment(setup, expression), edit, tmp_path)


def test_edit_to_plan_options_is_detected(tmp_path):
    setup = "from jaxrl_poison.experiment import Plan; X = 2.; f = jax.jit(lambda: X)"
    plan = "def plan(self, varying, wide): return Plan(options=(('y', float(f())),))"
    assert_edit_is_detected(define_experiment(setup, "options['y']", plan), "X = 3.", tmp_path)


def test_edit_to_batching_rule_is_detected(tmp_path):
    setup = (
        "from jaxrl_poison.experiment import Plan; X = 2.\n"
        "f = jax.custom_batching.custom_vmap(lambda x: x)\n"
        "f.def_vmap(lambda size, batched, x: (0 * x + X, True))"
    )
    plan = "def plan(self, varying, wide): return Plan(('x',), max_shared_runs=2)"
    namespace, grid = define_experiment(setup, "f(self.x)", plan), {"x": np.arange(256.0)}
    assert_edit_is_detected(namespace, "X = 3.", tmp_path, grid)


@pytest.mark.parametrize(
    "member",
    [
        "def coords(self): return {'y_dim0': [LABEL]}",
        "def dims(self): return {'y': (LABEL,)}",
        "def attrs(self): return {'unit': LABEL}",
    ],
)
def test_edit_to_labels_is_detected(member, tmp_path):
    namespace = define_experiment("LABEL = 'a'", "jnp.ones(1)", member)
    jp.sweep(namespace["Custom"](), out=tmp_path)
    namespace["LABEL"] = "b"
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(namespace["Custom"](), out=tmp_path)


def test_validation_runs_before_reuse(tmp_path):
    validate = "def validate(self):\n  if self.x > LIMIT: raise jp.InputError('above LIMIT')"
    namespace = define_experiment("LIMIT = 9", "self.x", validate)
    jp.sweep(namespace["Custom"](), {"x": [0.0, 5.0]}, out=tmp_path)
    namespace["LIMIT"] = 1
    with pytest.raises(jp.InputError, match="above LIMIT"):
        jp.sweep(namespace["Custom"](), {"x": [0.0, 5.0]}, out=tmp_path)


def test_program_with_a_callback_is_never_reused(tmp_path):
    namespace = define_experiment(
        "f = lambda: np.float32(2)", "jax.pure_callback(f, jnp.float32(0))"
    )
    trial = namespace["Custom"]()
    assert sweep_outputs(trial, out=tmp_path) == [2]
    namespace["f"] = lambda: np.float32(3)
    with pytest.raises(jp.InputError, match="cannot be reused"):
        jp.sweep(trial, out=tmp_path)
    assert sweep_outputs(trial) == sweep_outputs(trial, out=tmp_path, overwrite=True) == [3]


def interrupt_sweep(monkeypatch, *arguments, **options):
    """Runs a sweep in chunks of one run, and interrupts it at the last of its four chunks."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        record_chunks(patch, interrupt_at=3)
        jp.sweep(*arguments, seeds=4, chunk_size=1, **options)


def test_unfinished_work_resumes_with_another_chunk_size_but_not_after_an_edit(
    tmp_path, monkeypatch
):
    namespace = define_experiment("X = 2.", "X")
    trial = namespace["Custom"]()
    for name in ("unchanged", "edited"):
        interrupt_sweep(monkeypatch, trial, out=tmp_path / name)
    assert sweep_outputs(trial, seeds=4, chunk_size=3, out=tmp_path / "unchanged") == [2]
    namespace["X"] = 3.0
    with pytest.raises(jp.InputError, match="unfinished work computed with different user code"):
        jp.sweep(trial, seeds=4, out=tmp_path / "edited")
    assert sweep_outputs(trial, seeds=4, out=tmp_path / "edited", overwrite=True) == [3]


def test_unfinished_work_with_a_callback_restarts(tmp_path, monkeypatch):
    namespace = define_experiment(
        "X = 2", "jax.pure_callback(lambda: np.float32(X), jnp.float32(0))"
    )
    interrupt_sweep(monkeypatch, namespace["Custom"](), out=tmp_path)
    namespace["X"] = 3
    assert sweep_outputs(namespace["Custom"](), seeds=4, chunk_size=1, out=tmp_path) == [3]


def test_unchanged_user_code_is_not_compiled_again(compilations):
    trial = define_experiment("", "self.x * 17.25")["Custom"]()
    assert sweep_outputs(trial.replace(x=1.0)) == [17.25]
    compilations.clear()
    assert sweep_outputs(trial.replace(x=2.0)) == [34.5]
    assert not compilations


def test_edit_to_a_step_size_function_is_detected(tmp_path):
    step_size = {"value": 0.0}
    schedule = jax.jit(lambda count, discount: step_size["value"] + 0 * count)
    learner = tabular.QLearning(step_size=schedule, initial_value=0.0)
    trial = tabular.Trial(mdp=tabular.reservoir(), learner=learner, num_steps=20)
    assert_allclose(jp.sweep(trial, out=tmp_path)["q"], 0, atol=1e-4)
    step_size["value"] = 0.5
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(trial, out=tmp_path)
    assert abs(jp.sweep(trial)["q"]).max() > 1


OPTIMUM = tabular.Optimum(mdp=tabular.reservoir())
DISCOUNTS = {"mdp.discount": [0.5, 0.9]}


@pytest.mark.parametrize(
    ("grid", "difference"),
    [
        ({("mdp.discount", "seed"): ([0.5, 0.9], [0, 1])}, "axes"),
        ({"seed": [0, 1], **DISCOUNTS}, "axes"),
        ({"mdp.discount": {"low": 0.5, "high": 0.9}, "seed": [0, 1]}, "labels.mdp.discount"),
    ],
)
def test_grid_structure_is_part_of_the_identity(grid, difference, tmp_path):
    jp.sweep(OPTIMUM, DISCOUNTS, seeds=2, out=tmp_path)
    with pytest.raises(jp.InputError, match=f"another '{difference}'"):
        jp.sweep(OPTIMUM, grid, out=tmp_path)


def test_builtin_parts_are_not_traced_again(tmp_path, monkeypatch):
    expected = jp.sweep(OPTIMUM, DISCOUNTS)
    monkeypatch.delattr(compilation, "_lower_program")
    monkeypatch.delattr("jaxrl_poison.sweeps.fingerprint._trace_program")
    for _ in range(2):
        assert jp.sweep(OPTIMUM, DISCOUNTS, out=tmp_path).equals(expected)


def test_backend_is_part_of_the_identity(tmp_path):
    jp.sweep(OPTIMUM, DISCOUNTS, out=tmp_path)
    with jp.use_backend("reference"), pytest.raises(jp.InputError, match="different backend"):
        jp.sweep(OPTIMUM, DISCOUNTS, out=tmp_path)


def test_function_assigned_to_a_builtin_class_is_user_code(tmp_path, monkeypatch):
    expected = jp.sweep(OPTIMUM, DISCOUNTS, out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tabular.Optimum, "run", lambda self, key: {"y": jnp.float32(3)})
        assert sweep_outputs(OPTIMUM, DISCOUNTS) == [3]
        with pytest.raises(jp.InputError, match="different user code"):
            jp.sweep(OPTIMUM, DISCOUNTS, out=tmp_path)
    assert jp.sweep(OPTIMUM, DISCOUNTS).equals(expected)


def test_command_reuses_only_results_of_the_same_library_code(command, monkeypatch):
    arguments = ("audit", "reservoir", "--budgets", 2, "--protect", 1)
    assert "Wrote results.nc" in command(*arguments)
    (directory,) = Path("results").iterdir()
    assert f"Reused results.nc in {directory}" in command(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(user_code, "is_source_modified", lambda: True)
        assert "untraceable" in command(*arguments, "--out", directory, fails=True)
    monkeypatch.setattr(metadata, "SOURCE_DIGEST", "upgraded")
    assert "different library code" in command(*arguments, "--out", directory, fails=True)
    assert "Wrote results.nc" in command(*arguments)
    fingerprints = [jp.load(path).attrs["fingerprint"] for path in Path("results").iterdir()]
    assert len({json.loads(text)["library_code"] for text in fingerprints}) == 2


def test_results_without_a_fingerprint_open_and_are_not_replaced(tmp_path):
    path = Path(
        shutil.copy(Path(__file__).parents[1] / "stored/results-1.nc", tmp_path / "results.nc")
    )
    content = path.read_bytes()
    with pytest.raises(jp.InputError, match="earlier version"):
        jp.sweep(OPTIMUM, out=tmp_path)
    assert path.read_bytes() == content
    assert "q_clean" in jp.load(tmp_path)


def test_edit_to_an_environment_class_constant_is_detected(tmp_path):
    from gymnax.environments import CartPole

    from jaxrl_poison import deep

    class ScaledCartPole(CartPole):
        REWARD = 2.0

        def step_env(self, key, state, action, params):
            observation, state, _, *rest = super().step_env(key, state, action, params)
            return observation, state, jnp.float32(self.REWARD), *rest

    env = deep.environment(ScaledCartPole(), unit=1.0)
    agent = deep.DQN(hidden=(2,))
    weights = np.zeros(agent.get_network(env.shape, env.num_actions).size, np.float32)
    evaluation = deep.Evaluation(
        policy=deep.Policy(env=env, agent=agent, weights=weights), num_episodes=1
    )
    before = jp.sweep(evaluation, out=tmp_path)["return"]
    ScaledCartPole.REWARD = 3.0
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(evaluation, out=tmp_path)
    assert_allclose(jp.sweep(evaluation)["return"], 1.5 * before)


def test_edit_to_a_network_builder_is_detected(tmp_path):
    from flax import nnx

    from jaxrl_poison import deep

    options = {"action": 0}

    class FixedAction(nnx.Module):
        def __init__(self, shape, num_actions, rngs):
            self.bias, self.action = nnx.Param(jnp.zeros(num_actions)), options["action"]

        def __call__(self, observations):
            return 0 * observations[:, :2] + self.bias[...].at[self.action].set(1)[None]

    agent = deep.DQN(network=FixedAction)
    policy = deep.Policy(env=deep.environment("CartPole-v1"), agent=agent, weights=np.zeros(2))
    evaluation = deep.Evaluation(policy=policy, num_episodes=1)
    assert_allclose(jp.sweep(evaluation, out=tmp_path)["action_share"], [[1, 0]])
    options["action"] = 1
    with pytest.raises(jp.InputError, match="different user code"):
        jp.sweep(evaluation, out=tmp_path)
    assert_allclose(jp.sweep(evaluation)["action_share"], [[0, 1]])
