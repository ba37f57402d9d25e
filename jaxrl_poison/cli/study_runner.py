"""Runs a study in an output directory, for every command that writes one."""

import re
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from jaxrl_poison.cli.options import OutputOptions
from jaxrl_poison.cli.output import print_json, print_text
from jaxrl_poison.errors import FailedRunsWarning
from jaxrl_poison.reporting.text import escape_control_codes

if TYPE_CHECKING:
    import xarray as xr

    from jaxrl_poison.spec import Spec
    from jaxrl_poison.studies._common.protocol import ReportStudy, Study

_REPORT_NAME = "report.html"


def run_study[ConfigT: Spec](
    study: Study[ConfigT],
    config: ConfigT,
    name: str,
    options: OutputOptions,
    write_extra_files: Callable[[ConfigT, xr.Dataset, Path], dict[str, Path]] | None = None,
    attributes: Mapping[str, str] = MappingProxyType({}),
) -> None:
    """Runs, resumes or reuses a study, writes its results and figures, and prints its summary.

    Args:
        study: A module of `jaxrl_poison.studies`.
        config: The study's `Config`.
        name: Prefix of the default output directory's name.
        options: The command's output flags.
        write_extra_files: Called on the primary process with the resolved config, the results and
            the locked output directory. Returns the paths that it wrote, by JSON key.
        attributes: Further attributes of the results, such as the command line, which do not affect
            reuse. They replace those of reused results.

    Raises:
        InputError: If the directory holds other results or a user's file with an artifact's name,
            and `options.overwrite` is false.
    """
    from jaxrl_poison.cli import settings
    from jaxrl_poison.plot.style import render_figure
    from jaxrl_poison.sweeps import hosts
    from jaxrl_poison.sweeps.storage.artifacts import check_replaceable, write_artifact
    from jaxrl_poison.sweeps.storage.output_directory import OutputDirectory

    config = settings.resolve_settings(config, options)
    metadata = _build_study_metadata(config)
    suffix = f".{options.figure_format}"
    artifact_names = [name.replace(".png", suffix) for name in study.ARTIFACT_NAMES]
    artifact_names.append(settings.FILE_NAME)
    path = options.out or _get_default_directory(name, metadata["fingerprint"])
    extra_paths: dict[str, Path] = {}
    artifact_paths: list[Path] = []
    with OutputDirectory(path, metadata, options.overwrite, artifact_names) as directory:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FailedRunsWarning)  # The summary counts failed runs.
            results = directory.load_or_compute(lambda: study.run(config).assign_attrs(attributes))
        results.attrs.update(attributes)
        if hosts.is_primary_process():
            if write_extra_files:
                extra_paths = write_extra_files(config, results, path)
            artifacts = {
                path / f"{stem}{suffix}": render_figure(figure, options.figure_format)
                for stem, figure in study.figures(results).items()
            }
            if _REPORT_NAME in study.ARTIFACT_NAMES:
                artifacts[path / _REPORT_NAME] = cast("ReportStudy", study).report(results).encode()
                extra_paths["report"] = path / _REPORT_NAME
            artifacts[path / settings.FILE_NAME] = settings.format_settings(config)
            for artifact_path, content in artifacts.items():
                if not options.overwrite:  # The user may have created it during the computation.
                    check_replaceable(artifact_path)
                write_artifact(artifact_path, content)
                artifact_paths.append(artifact_path)

    written_paths = list(dict.fromkeys([*extra_paths.values(), *artifact_paths]))
    status = _format_status(path, written_paths, directory.was_reused)
    if options.json:
        summary = study.summarise(results)
        summary |= {key: str(value) for key, value in {**extra_paths, "out": path}.items()}
        if hosts.is_multiprocess():
            summary["local_runs"] = results.attrs.get("local_runs")
        print_json(summary)
        if directory.was_reused and hosts.is_primary_process():
            print(escape_control_codes(status), file=sys.stderr)
    elif hosts.is_primary_process():
        print_text(f"{study.describe(results)}\n\n{status}")


def _build_study_metadata(config: Spec) -> dict[str, Any]:
    """Returns the netCDF attributes that identify the results of `config`."""
    from jaxrl_poison.studies._common.metadata import get_study_settings
    from jaxrl_poison.sweeps.identity.user_code import has_user_code
    from jaxrl_poison.sweeps.storage.metadata import build_metadata, extend_fingerprint

    # A study computes on the host between its sweeps, so it cannot be traced as a whole.
    untraceable = "user code in a study" if has_user_code(config) else ""
    return extend_fingerprint(build_metadata(get_study_settings(config)), untraceable=untraceable)


def _get_default_directory(name: str, fingerprint: str) -> Path:
    from jaxrl_poison.sweeps.storage.metadata import compute_digest

    safe_name = re.sub(r"[^\w-]+", "-", name)
    return Path("results", f"{safe_name}-{compute_digest(fingerprint)[:8]}")


def _format_status(directory: Path, artifact_paths: list[Path], was_reused: bool) -> str:
    names = [path.name for path in artifact_paths]
    if not was_reused:
        return f"Wrote {', '.join(['results.nc', *names])} to {directory}"
    return f"Reused results.nc in {directory}" + (
        f", and wrote {', '.join(names)}" if names else ""
    )
