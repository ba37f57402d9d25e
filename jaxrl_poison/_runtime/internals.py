"""The only module that imports unstable parts of JAX: lazily, and only on tested versions.

Access a name as an attribute, such as `internals.Jaxpr`, inside the function that needs it, after
checking `get_version_mismatch()`. To support a new JAX release, add it to `TESTED_VERSIONS` and run
the tests and `benchmarks/speed.py` on a CPU and on a GPU.
"""

import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

import jax
import jaxlib

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr as Jaxpr

TESTED_VERSIONS = ("0.11.2",)

_MODULES = {
    "arith": "jax.extend.mlir.dialects.arith",
    "ir": "jax.extend.mlir.ir",
    "memref": "jax.extend.mlir.dialects.memref",
    "mosaic": "jax.experimental.mosaic.gpu",
    "xla_bridge": "jax._src.xla_bridge",
    "pallas": "jax.experimental.pallas.mosaic_gpu",
}
_MEMBERS = {
    "Jaxpr": "jax.extend.core",
    "JaxprEqn": "jax.extend.core",
    "Literal": "jax.extend.core",
    "dce_jaxpr_consts": "jax.interpreters.partial_eval",
    "decompress_executable": "jax._src.compilation_cache",
    "define_prng_impl": "jax.extend.random",
    "eval_jaxpr": "jax.core",
    "global_state": "jax._src.distributed",
    "jaxprs_in_params": "jax.extend.core",
    "make_gloo_tcp_collectives": "jaxlib._jax",
    "set_xla_metadata": "jax.experimental.xla_metadata",
}
# JAX's modules import each other in cycles, which is unsafe from several tracing threads at once.
_IMPORT_LOCK = threading.RLock()


def get_version_mismatch() -> str | None:
    """Returns why the installed JAX's internals must not be used, or None if they were tested."""
    for package in (jax, jaxlib):
        if package.__version__ not in TESTED_VERSIONS:
            return (
                f"{package.__name__} {package.__version__} is untested "
                f"(tested: {', '.join(TESTED_VERSIONS)})"
            )
    return None


def __getattr__(name: str) -> Any:
    if name not in _MODULES and name not in _MEMBERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if mismatch := get_version_mismatch():
        raise ImportError(f"cannot import the JAX internal {name!r}: {mismatch}")
    with _IMPORT_LOCK:
        if name in _MODULES:
            return import_module(_MODULES[name])
        return getattr(import_module(_MEMBERS[name]), name)
