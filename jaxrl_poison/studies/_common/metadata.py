"""The dataset attributes of a study's results."""

import json
from collections.abc import Iterable

import xarray as xr

from jaxrl_poison._runtime.backends import merge_backend_attributes
from jaxrl_poison.spec import Spec
from jaxrl_poison.sweeps.storage.metadata import build_metadata, compute_digest, extend_fingerprint


def get_study_settings(config: Spec) -> dict[str, object]:
    """Returns the settings that identify a study: its module or package name, and `config`."""
    name = type(config).__module__.removeprefix("jaxrl_poison.studies.").partition(".")[0]
    return {"study": name, "config": config}


def attach_metadata(
    results: xr.Dataset, config: Spec, sweeps: Iterable[xr.Dataset], **attributes: object
) -> xr.Dataset:
    """Replaces the attributes of `results` in place with the study's settings and provenance.

    Args:
        results: The study's dataset.
        config: The study's `Config`.
        sweeps: The datasets of the study's sweeps. Their times are summed, and the first one
            supplies `device` and `local_runs`.
        **attributes: Further attributes, which take precedence.

    Returns:
        `results`.
    """
    sweep_attrs = [sweep.attrs for sweep in sweeps]
    metadata = build_metadata(get_study_settings(config))
    fingerprints = [attrs["fingerprint"] for attrs in sweep_attrs]
    if any("user_code" in json.loads(fingerprint) for fingerprint in fingerprints):
        metadata = extend_fingerprint(metadata, user_code=compute_digest("".join(fingerprints)))
    for name in ("compile_seconds", "run_seconds"):
        metadata[name] = sum(attrs[name] for attrs in sweep_attrs)
    metadata |= {name: sweep_attrs[0][name] for name in ("device", "local_runs")}
    results.attrs = {**metadata, **merge_backend_attributes(sweep_attrs), **attributes}
    return results
