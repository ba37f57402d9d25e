"""Selects the devices that support a computation's floating-point precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import jax

_FLOAT64_PLATFORMS = ("cpu", "gpu")
_IS_TF32_ALLOWED = jax.make_user_context(default_value=False)  # Part of JAX's tracing cache keys.


def get_devices(float64: bool) -> tuple[jax.Device, ...]:
    """Selects this process's devices for a computation.

    Args:
        float64: Whether the computation needs float64.

    Returns:
        The default backend's local devices, or the CPU's if that backend lacks a needed float64.
    """
    requires_cpu = float64 and jax.default_backend() not in _FLOAT64_PLATFORMS
    return tuple(jax.local_devices(backend="cpu" if requires_cpu else None))


def get_current_devices() -> tuple[jax.Device, ...]:
    """Returns the devices for the precision of the enclosing `use_precision` scope."""
    return get_devices(jax.config.read("jax_enable_x64"))


def is_on_cpu() -> bool:
    """Returns whether `get_current_devices` selects CPUs."""
    return get_current_devices()[0].platform == "cpu"


def supports_mosaic_gpu() -> bool:
    """Returns whether the devices are NVIDIA GPUs, which is necessary for the GPU kernel."""
    device = get_devices(float64=True)[0]
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def get_compute_capabilities() -> set[str]:
    """Returns the compute capabilities of the local NVIDIA GPUs, such as `{"9.0"}`."""
    return {device.compute_capability for device in get_devices(float64=True)}


@contextmanager
def highest_matmul_precision() -> Iterator[None]:
    """Opens a scope in which accelerators do not round float32 products to TF32 or bfloat16."""
    with jax.default_matmul_precision("highest"), allow_tf32(False):
        yield


def allow_tf32(is_allowed: bool) -> AbstractContextManager[None]:
    """Returns a thread-local scope that sets the precision of `network_matmul_precision`."""
    return _IS_TF32_ALLOWED(is_allowed)


def network_matmul_precision() -> AbstractContextManager[None]:
    """Returns the scope of a network's forward pass: full precision, unless inside `allow_tf32`."""
    return jax.default_matmul_precision("tensorfloat32" if _IS_TF32_ALLOWED.value else "highest")


@contextmanager
def use_precision(float64: bool) -> Iterator[None]:
    """Sets JAX's precision, and a default device that supports it, in the current thread.

    Args:
        float64: Whether to enable 64-bit types while the block runs.
    """
    device = get_devices(float64)[0]
    is_default = device == jax.local_devices()[0]
    with jax.enable_x64(float64), nullcontext() if is_default else jax.default_device(device):
        yield
