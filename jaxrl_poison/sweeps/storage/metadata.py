"""Builds and compares the settings, fingerprint, versions and device stored with every result."""

import functools
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxrl_poison._runtime.backends import get_backend
from jaxrl_poison._runtime.source_digest import SOURCE_DIGEST
from jaxrl_poison._version import __version__
from jaxrl_poison.errors import format_items
from jaxrl_poison.sweeps.storage.settings import find_differences, serialise_settings

type Attributes = dict[str, Any]
"""The global attributes of a dataset, whose values are strings or numbers."""

FORMAT_VERSION = 1
_NUMERICAL_LIBRARIES = ("ale-py", "clarabel", "flax", "gymnax", "optax", "scipy")
_NUMERICAL_OPTIONS = (
    "jax_default_prng_impl",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
)


def compute_digest(text: str) -> str:
    """Returns the first 64 bits of the SHA-256 of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def get_trace_options() -> tuple[str, ...]:
    """Returns the backend and the JAX options that change what the same code computes."""
    return get_backend(), *(str(getattr(jax.config, name)) for name in _NUMERICAL_OPTIONS)


def build_metadata(settings: object, device: jax.Device | None = None) -> Attributes:
    """Builds the attributes that identify a computation.

    Args:
        settings: The values that define the computation, for `serialise_settings`.
        device: The device that runs it. Defaults to the first local device.

    Returns:
        `format_version`, `settings`, `fingerprint`, `versions` and `device`. The fingerprint
        identifies a computation of built-in parts. For user code, apply `extend_fingerprint`.
    """
    device = device or jax.local_devices()[0]
    settings_json = json.dumps(serialise_settings(settings))
    backend, *jax_options = get_trace_options()
    fingerprint = {
        "library_code": SOURCE_DIGEST,
        "library_versions": compute_digest(json.dumps(_get_versions())),
        "backend": backend,
        "jax_options": " ".join(jax_options),
        "settings": compute_digest(settings_json),
    }
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings_json,
        "fingerprint": json.dumps(fingerprint),
        "versions": json.dumps({**_get_versions(), "python": platform.python_version()}),
        "device": f"{device.platform}: {device.device_kind}",
    }


def extend_fingerprint(attrs: Mapping[str, Any], **components: str) -> Attributes:
    """Adds components to a fingerprint.

    Args:
        attrs: The result of `build_metadata`.
        **components: `user_code`, a digest of what user code computes, and `untraceable`, the name
            of anything that this digest cannot cover, which prevents reuse. "" is omitted.

    Returns:
        A copy of `attrs` with the extended fingerprint.
    """
    additions = {name: value for name, value in components.items() if value}
    return {**attrs, "fingerprint": json.dumps(json.loads(attrs["fingerprint"]) | additions)}


def get_untraceable(attrs: Mapping[str, Any]) -> str:
    """Returns the name of what prevents the reuse of results with these attributes, or ""."""
    return json.loads(attrs["fingerprint"]).get("untraceable", "")


def find_mismatch(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> str:
    """Compares the attributes `settings` and `fingerprint` of two computations.

    Args:
        stored: The attributes on disk.
        requested: The attributes of the current computation.

    Returns:
        A phrase that names the difference, to follow "holds an experiment", or "" if none.
    """
    if "fingerprint" in requested and "fingerprint" not in stored:
        return "from an earlier version of jaxrl_poison, without a fingerprint"
    if paths := find_differences(json.loads(stored["settings"]), json.loads(requested["settings"])):
        return f"with another {format_items(paths)}"
    fingerprints = (json.loads(attrs.get("fingerprint", "{}")) for attrs in (stored, requested))
    if components := find_differences(*fingerprints):
        return f"computed with different {', '.join(components).replace('_', ' ')}"
    return ""


@functools.cache
def _get_versions() -> dict[str, str]:
    versions = {
        "jaxrl_poison": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "numpy": np.__version__,
    }
    for name in _NUMERICAL_LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
