"""Compiles and caches functions of a batch of runs, sharded over this process's devices."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jaxrl_poison._runtime.backends import BackendUsage, find_backends
from jaxrl_poison._runtime.devices import get_current_devices, highest_matmul_precision, is_on_cpu
from jaxrl_poison._runtime.tracing import use_trace_token
from jaxrl_poison.sweeps.identity.program_digest import ProgramDigest, compute_program_digest
from jaxrl_poison.sweeps.storage.metadata import get_trace_options

RUN_AXIS = "runs"
MAX_CACHED_EXECUTABLES = 40
"""A CPU executable has 200 to 700 memory mappings, and Linux allows 65,530 per process."""


class SweepOptions(NamedTuple):
    """The validated execution options of one sweep.

    Attributes:
        outputs: Names of the outputs to return, or None for all.
        vectorised: Whether to vmap large chunks, instead of running small ones on each core.
        chunk_size: Maximum number of runs in one compiled call, or None for no limit.
        compiler: The sweep's compiler.
        pad_chunks: Whether chunks on a CPU have `Plan.vmap_size` runs for each device whatever the
            run count, so that one program serves grids of all sizes.
    """

    outputs: tuple[str, ...] | None
    vectorised: bool
    chunk_size: int | None
    compiler: Compiler
    pad_chunks: bool = False


class _Signature(NamedTuple):
    function: Callable[..., PyTree]
    static_key: Hashable
    argument_structure: PyTreeDef
    argument_shapes: tuple[jax.ShapeDtypeStruct, ...]
    donate_last: bool


class _CompiledProgram(NamedTuple):
    executable: jax.stages.Compiled
    backends: frozenset[BackendUsage]
    digest: ProgramDigest | None = None


class Compiler:
    """The compiler of one sweep's programs.

    Programs of built-in parts are cached between sweeps. Programs with user code are traced again
    in every sweep, and only XLA's compilation is skipped if the trace is unchanged.

    Attributes:
        has_user_code: Whether the programs may contain user code.
        backends: The backends of all programs that were requested.
        digests: The digests of those programs, if `has_user_code`.
    """

    def __init__(self, has_user_code: bool) -> None:
        self.has_user_code = has_user_code
        self.backends: set[BackendUsage] = set()
        self.digests: set[ProgramDigest] = set()
        self._trace_token = object() if has_user_code else None
        self._programs: dict[Hashable, _CompiledProgram] = {}

    def use_trace_scope(self) -> AbstractContextManager[None]:
        """Returns the thread-local scope in which user code must run, on the host too."""
        return use_trace_token(self._trace_token)

    def compile(
        self,
        function: Callable[..., PyTree],
        static_key: Hashable,
        *arguments: PyTree,
        donate_last: bool = False,
    ) -> jax.stages.Compiled:
        """Compiles `function(static_key, *arguments)`.

        Args:
            function: A function whose results have a leading batch axis.
            static_key: Everything except the arguments' shapes that the program depends on.
            *arguments: Arrays or their shapes. The first argument is replicated on all devices,
                and the others are sharded along their leading axis.
            donate_last: Whether the results may reuse the buffers of the last argument.

        Returns:
            The executable, which takes `*arguments`.
        """
        shapes, structure = jax.tree.flatten(get_abstract_values(arguments))
        signature = _Signature(function, static_key, structure, tuple(shapes), donate_last)
        trace_options = jax.config.read("jax_enable_x64"), *get_trace_options()
        # The sweep holds its programs, since it may have more than the process-wide cache.
        if (program := self._programs.get((signature, trace_options))) is None:
            if self.has_user_code:
                with self.use_trace_scope():
                    program = _compile_user_code(signature)
            else:
                program = _compile_builtin(signature, trace_options)
            self._programs[signature, trace_options] = program
        self.backends.update(program.backends)
        if program.digest:
            self.digests.add(program.digest)
        return program.executable


def make_sharding(*axis_names: str) -> NamedSharding:
    """Returns a sharding over the local devices: replicated, or split along `RUN_AXIS`."""
    mesh = Mesh(np.array(get_current_devices()), (RUN_AXIS,))
    return NamedSharding(mesh, PartitionSpec(*axis_names))


def get_abstract_values(tree: PyTree) -> PyTree:
    """Returns the shape of each leaf, and its dtype in the current precision."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)),
        tree,
    )


def clear_executable_cache() -> None:
    """Releases the executables that are cached between sweeps."""
    _get_cache_entry.cache_clear()


@functools.lru_cache(maxsize=MAX_CACHED_EXECUTABLES)
def _get_cache_entry(cache_key: Hashable) -> list[_CompiledProgram]:
    """Returns an entry of the process-wide cache, which is empty until a program is appended."""
    return []


def _compile_builtin(signature: _Signature, trace_options: Hashable) -> _CompiledProgram:
    if not (entry := _get_cache_entry((signature, trace_options))):
        _, lowered = _lower_program(signature, keep_unused=False)
        entry.append(_CompiledProgram(_compile_lowered(lowered), find_backends(lowered)))
    return entry[0]


def _compile_user_code(signature: _Signature) -> _CompiledProgram:
    traced, lowered = _lower_program(signature, keep_unused=True)
    digest = compute_program_digest(traced, lowered)
    cache_key = digest.value, lowered.in_tree, lowered.out_tree, get_current_devices()
    entry = [] if digest.has_host_state else _get_cache_entry(cache_key)
    # The digest omits the backend labels, so only the executable is reused.
    executable = entry[0].executable if entry else _compile_lowered(lowered)
    entry[:] = [_CompiledProgram(executable, find_backends(lowered), digest)]
    return entry[0]


def _lower_program(
    signature: _Signature, keep_unused: bool
) -> tuple[jax.stages.Traced, jax.stages.Lowered]:
    arguments = jax.tree.unflatten(signature.argument_structure, signature.argument_shapes)
    replicated, sharded = make_sharding(), make_sharding(RUN_AXIS)
    shardings = (replicated, *[sharded] * (len(arguments) - 1))
    function = functools.partial(signature.function, signature.static_key)
    if sharded.mesh.size > 1:
        in_specs = tuple(sharding.spec for sharding in shardings)
        function = jax.shard_map(
            function, mesh=sharded.mesh, in_specs=in_specs, out_specs=sharded.spec, check_vma=False
        )
    jitted = jax.jit(
        function,
        in_shardings=shardings,
        out_shardings=sharded,
        donate_argnums=(len(arguments) - 1,) if signature.donate_last else (),
        keep_unused=keep_unused,
    )
    with highest_matmul_precision():
        traced = jitted.trace(*arguments)
        return traced, traced.lower()


def _compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    if not is_on_cpu():
        return lowered.compile()
    # LLVM's default is at most 256 bits, even if the CPU has wider vectors.
    return lowered.compile(compiler_options={"xla_cpu_prefer_vector_width": 512})
