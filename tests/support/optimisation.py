"""Compiles at the XLA optimisation level that users get, instead of the suite's level 0."""

import contextlib
from unittest import mock

import jax

from jaxrl_poison.sweeps.execution.compilation import clear_executable_cache

DEFAULT_LEVEL = 3


@contextlib.contextmanager
def use_default_optimisation():
    """Overrides the level in `Lowered.compile`, and fails if the block compiles nothing there.

    JAX's persistent cache includes the compiler options in its key.
    """
    original_compile, executables = jax.stages.Lowered.compile, []

    def compile_optimised(lowered, compiler_options=None):
        options = {**(compiler_options or {}), "xla_backend_optimization_level": DEFAULT_LEVEL}
        executables.append(original_compile(lowered, options))
        return executables[-1]

    clear_executable_cache()  # Its keys omit the compiler options.
    with mock.patch.object(jax.stages.Lowered, "compile", compile_optimised):
        yield
    assert executables, "the test reused an executable that may have optimisation level 0"
