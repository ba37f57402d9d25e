"""The GPU kernel equals the reference backend. Without a GPU, its threads are emulated."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.experimental.pallas import run_state
from numpy.testing import assert_allclose
from support import reference_learners

import jaxrl_poison as jp
from jaxrl_poison import tabular
from jaxrl_poison._runtime.backends import BackendFallbackWarning, use_backend
from jaxrl_poison._runtime.devices import supports_mosaic_gpu
from jaxrl_poison.tabular.indexing import read
from jaxrl_poison.tabular.simulation.loops import gpu_check, gpu_primitives
from jaxrl_poison.tabular.simulation.loops.gpu_loop import run_gpu_loop
from jaxrl_poison.tabular.simulation.loops.jaxpr_scalariser import UnsupportedKernelError

HAS_GPU = supports_mosaic_gpu()
MDP = reference_learners.make_irregular_model(5, "reward")
UNIFORM_POLICY = MDP.available / np.maximum(MDP.available.sum(1, keepdims=True), 1)
FEATURES = np.random.default_rng(0).normal(size=(5, 2))
EPSILON_GREEDY = tabular.QLearning(explore_prob=0.3)
TRIAL = tabular.Trial(
    mdp=MDP,
    learner=tabular.QLearning(step_size=tabular.Decaying(power=0.8)),
    attack=tabular.RandomBall(budget=1),
    num_steps=211,
    num_records=2,
)
SUPPORTED_TRIALS = {
    "Q": TRIAL,
    "epsilon-greedy Q, many outcomes": TRIAL.replace(
        mdp=tabular.garnet(30, 20, 12), learner=EPSILON_GREEDY
    ),
    "TD": TRIAL.replace(learner=tabular.TDLambda()),
    "TD, features, SpotCheck": TRIAL.replace(
        learner=tabular.TDLambda(features=FEATURES, policy=UNIFORM_POLICY),
        defence=tabular.SpotCheck(share=0.2),
    ),
    "PushQ": TRIAL.replace(attack=tabular.PushQ(target=tabular.partial_target(MDP, {0: 1, 2: 1}))),
    "MisreportedStates, RunningMedian": TRIAL.replace(
        attack=tabular.MisreportedStates(budget=1),
        defence=tabular.RunningMedian(window=5, spread=1.0),
    ),
}


class EmulatedMemory:
    def __init__(self, reference):
        self.reference = reference

    def load(self, index):
        return self.reference[index]

    def store(self, index, value):
        self.reference[index] = value


def emulate_threads(thread_function, thread_count, inputs, output_shapes):
    """Replaces `launch_threads` by a sequential loop over the threads."""

    @run_state
    def run_threads(references):
        memory = [list(map(EmulatedMemory, group)) for group in references]
        jax.lax.fori_loop(
            0, thread_count, lambda thread, _: thread_function(jnp.int64(thread), *memory), None
        )

    # Not zeros, so that an entry that no thread writes is detected.
    outputs = [jnp.full(output.shape, 7, output.dtype) for output in output_shapes]
    return run_threads((inputs, outputs))[1]


@pytest.fixture
def mock_gpu(monkeypatch):
    """Makes every module detect a tested NVIDIA GPU whose self-check has not yet run."""
    for name, module in sys.modules.copy().items():
        if name.startswith("jaxrl_poison.") and "supports_mosaic_gpu" in vars(module):
            monkeypatch.setattr(module, "supports_mosaic_gpu", lambda: True)
    monkeypatch.setattr(gpu_check, "get_compute_capabilities", lambda: {"9.0"})
    uncached_self_check = gpu_check.run_self_check.__wrapped__
    monkeypatch.setattr(gpu_check, "run_self_check", functools.cache(uncached_self_check))


@pytest.fixture
def skip_self_check(mock_gpu, monkeypatch):
    monkeypatch.setattr(gpu_check, "run_self_check", lambda: None)


@pytest.fixture
def thread_counts(monkeypatch):
    """Records the thread count of each traced kernel. Without a GPU, emulates the threads."""
    counts, launch = [], gpu_primitives.launch_threads if HAS_GPU else emulate_threads

    def record_launch(thread_function, thread_count, *arguments):
        counts.append(thread_count)
        return launch(thread_function, thread_count, *arguments)

    monkeypatch.setattr(gpu_primitives, "launch_threads", record_launch)
    return counts


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assert_matches_reference(trial):
    """Returns the attributes of the sweep in the wide layout."""
    grid = {"attack.budget": np.linspace(0, 0.7, 90)}
    actual = jp.sweep(trial, grid, seeds=3, layout="wide")
    with use_backend("reference"):
        expected = jp.sweep(trial, grid, seeds=3, layout="wide")
    assert expected.attrs["backend"] == "reference"
    # Whether a perturbation near zero counts as tampering depends on rounding.
    datasets = (runs.drop_vars("steps_tampered", errors="ignore") for runs in (actual, expected))
    xr.testing.assert_allclose(*datasets, rtol=1e-4, atol=1e-4)
    return actual.attrs


@pytest.mark.parametrize("name", SUPPORTED_TRIALS)
def test_kernel_equals_reference(name, thread_counts, skip_self_check):
    attributes = assert_matches_reference(SUPPORTED_TRIALS[name])
    assert "gpu-kernel" in attributes["backend"] and "backend_fallback" not in attributes
    assert (max(thread_counts) > 128) == (name != "TD")  # TD uses superposition.


def test_unsupported_step_falls_back_with_its_reason(thread_counts, skip_self_check):
    with pytest.warns(BackendFallbackWarning, match="the GPU kernel does not support"):
        attributes = assert_matches_reference(TRIAL.replace(learner=tabular.SynchronousQLearning()))
    assert attributes["backend"] == "shared-trajectory, xla-loop"
    assert "the primitive " in attributes["backend_fallback"]


def test_self_check_passes_and_runs_once_even_while_tracing(thread_counts, mock_gpu):
    reasons = []
    jax.make_jaxpr(lambda: reasons.append(gpu_check.get_kernel_fallback_reason()))()
    reasons.append(gpu_check.get_kernel_fallback_reason())
    assert reasons == [None, None] and thread_counts.count(256) == 2  # One for each layout.


@pytest.mark.parametrize("coalesced", [False, True])
def test_self_check_lowers_for_cuda(coalesced, float64):
    loop = functools.partial(gpu_check._run_kernel, coalesced)
    assert "mosaic_gpu" in lower_for_cuda(lambda: gpu_check._run_batch(loop))


def test_kernel_with_uniform_loads_fails_self_check_and_falls_back(mock_gpu, monkeypatch):
    def launch_with_uniform_loads(thread_function, *arguments):
        # Simulates a compiler that treats the thread index as uniform within a warp.
        return emulate_threads(
            lambda thread, *memory: thread_function(thread & ~31, *memory), *arguments
        )

    monkeypatch.setattr(gpu_primitives, "launch_threads", launch_with_uniform_loads)
    with pytest.warns(BackendFallbackWarning, match="failed its self-check: .* of q differ"):
        attributes = assert_matches_reference(TRIAL.replace(learner=EPSILON_GREEDY, num_steps=50))
    assert attributes["backend"] == "xla-loop"


@pytest.mark.parametrize(
    ("capability", "backend", "expected"),
    [
        ("7.5", "gpu-kernel", "needs compute capability 8.0 or more, got 7.5"),
        ("8.0", "auto", "untested on compute capability 8.0"),
        ("10.0", "auto", "untested on compute capability 10.0"),
        ("10.0", "gpu-kernel", "self-check raised RuntimeError: no such instruction"),
    ],
)
def test_kernel_is_limited_to_tested_gpus(capability, backend, expected, mock_gpu, monkeypatch):
    def fail_to_compile(*arguments):
        raise RuntimeError("no such instruction\nsecond line")

    monkeypatch.setattr(gpu_primitives, "launch_threads", fail_to_compile)
    monkeypatch.setattr(gpu_check, "get_compute_capabilities", lambda: {"9.0", capability})
    with use_backend(backend):
        assert expected in gpu_check.get_kernel_fallback_reason()


@pytest.mark.parametrize("coalesced", [False, True])
def test_out_of_bounds_windows_are_clamped_as_in_xla(coalesced, thread_counts, float64):
    def run(loop, table, shift):
        def step(index, carry):
            table, total = carry
            row = jax.lax.dynamic_slice(
                table, (index - shift, shift), (1, 2), allow_negative_indices=False
            )
            values = jnp.concatenate([row, -row * row], 1)[0]
            total += read(values, index % 4) + values.argmax() + values[::2].min()
            table = jax.lax.dynamic_update_slice(table, row / 2 + 1, (shift, jnp.int32(index)))
            return table, total

        return loop(step, (table, 0.0 * table[0, 0]))

    def run_grid(loop):
        run_tables = jax.vmap(functools.partial(run, loop), (0, None))
        tables = np.random.default_rng(0).normal(size=(3, 4, 3))
        return jax.jit(jax.vmap(run_tables, (None, 0)))(tables, np.int32([0, 1, 2, 5]))

    actual = run_grid(functools.partial(run_gpu_loop, 7, coalesced=coalesced))
    expected = run_grid(functools.partial(jax.lax.fori_loop, np.int32(0), np.int32(7)))
    jax.tree.map(assert_allclose, actual, expected)


def read_overwritten_table(index, table):
    return jax.lax.dynamic_update_slice(table, jnp.ones(1), (index,)) + table


def update_constant_table(index, table):
    return jax.lax.dynamic_update_slice(np.arange(3.0), table[:1], (index,))


@pytest.mark.parametrize(
    ("step", "size", "message"),
    [
        (read_overwritten_table, 3, "before a write"),
        (update_constant_table, 3, "a table that is not carried"),
        (lambda index, table: table + 1, 257, r"shape \(257,\) \(limit 256 entries\)"),
        (lambda index, table: table.astype(jnp.float16).astype(float), 3, "the dtype float16"),
    ],
)
def test_unsupported_step_raises(step, size, message, thread_counts, float64):
    with pytest.raises(UnsupportedKernelError, match=message):
        run_gpu_loop(2, step, jnp.zeros(size), coalesced=False)


@pytest.mark.parametrize("name", SUPPORTED_TRIALS)
def test_kernel_lowers_for_cuda(name, skip_self_check, float64):
    trial = SUPPORTED_TRIALS[name]
    options = dict(trial.plan(set(), wide=True).options)
    assert "mosaic_gpu" in lower_for_cuda(
        lambda trial: trial.run(jax.random.key(0), **options), trial
    )


DTYPES = [np.float32, np.float64, np.int32, np.uint32, np.int64, np.uint64]


def apply_scalar_operations(index, carry):
    results = []
    for x, y in carry[0]:
        results += [x + y, x - y, x * y, jax.lax.div(x, y), abs(x), x * x, x**3, jnp.square(x)]
        results += [jnp.minimum(x, y), jnp.maximum(x, y), jnp.where(x < y, x, y), -x]
        results += [x <= y, x >= y, x == y, x != y, ~(x > y) ^ (x < 1) | (y > 3) & (y < x)]
        results += [abs(y).astype(dtype) for dtype in [*DTYPES, bool]] + [(x < y).astype(x.dtype)]
        if jnp.issubdtype(x.dtype, jnp.floating):
            results += [jnp.exp(x), jnp.log(abs(y)), jnp.sqrt(abs(y))]
        else:
            results += [x % y, x // y, x << 3, x >> 1, x & y, x | y, x ^ y, ~x]
    return carry[0], results


def test_scalar_operations_equal_xla_and_lower_for_cuda(thread_counts, float64, monkeypatch):
    values = np.array([[-7.5, 2.25], [3, -2], [0, 5], [4, 4]])
    pairs = [
        tuple((abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype).T)
        for dtype in DTYPES
    ]
    expected = jax.vmap(lambda pairs: apply_scalar_operations(0, (pairs,)))(pairs)
    carry = pairs, jax.tree.map(jnp.zeros_like, expected[1])

    def run(carry):
        return run_gpu_loop(1, apply_scalar_operations, carry, coalesced=False)

    actual = jax.jit(jax.vmap(run))(carry)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-6), actual, expected)
    monkeypatch.undo()  # Restores the real `launch_threads`.
    assert "mosaic_gpu" in lower_for_cuda(jax.vmap(run), carry)
