"""Saves and loads a policy: settings as JSON and weights as NumPy arrays. Nothing is pickled."""

import errno
import json
from pathlib import Path

from filelock import FileLock

from jaxrl_poison._runtime.atomic_write import PathLike, atomic_output_path, write_atomically
from jaxrl_poison.deep.checkpoints import files, schema
from jaxrl_poison.deep.checkpoints.components import Settings
from jaxrl_poison.deep.checkpoints.schema import FORMAT_VERSION, StoredArrays
from jaxrl_poison.deep.defences.base import Defence
from jaxrl_poison.deep.environments.construction import EnvironmentLike
from jaxrl_poison.deep.networks.functional import NetworkBuilder
from jaxrl_poison.deep.policies.policy import Policy
from jaxrl_poison.errors import InputError, prefix_errors


def save(policy: Policy, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a checkpoint directory, and verifies that it loads.

    An interruption leaves the previous checkpoint or the new one. Other files in the directory
    are preserved, and a lock serialises concurrent saves. Any or all processes of a cluster may
    call this.

    Args:
        policy: The agent to save.
        path: A new or empty directory, or a checkpoint. Symbolic links are followed.
        overwrite: Whether to replace the checkpoint of a different agent.

    Raises:
        InputError: If `path` holds something other than a checkpoint, or holds a different agent
            and `overwrite` is false, or if the policy wraps a function or a module.
        OSError: If the files cannot be written or read back.
    """
    if not isinstance(policy, Policy):
        raise InputError(f"policy must be a deep.Policy, got {policy!r:.60}; use trial.policy")
    directory = Path(path).resolve()
    if not (directory / files.LOCK_FILE).exists():
        _read_previous_settings(directory)  # Refuse before creating a lock among foreign files.
    weights_file, content = files.encode_weights(policy.parameters)
    settings = schema.encode_policy(policy, weights_file)
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / files.LOCK_FILE):
        previous = _read_previous_settings(directory)
        is_same = bool(previous and schema.is_same_policy(previous, settings, policy.weights))
        if previous is not None and not is_same and not overwrite:
            raise InputError(
                f"{directory} holds another agent or a damaged checkpoint; choose another path, "
                "or pass overwrite=True (--overwrite)"
            )
        if previous and is_same and _is_loadable(directory, policy):
            files.remove_obsolete_files(directory, previous.get("weights_file"))
            return
        for name in (files.SETTINGS_FILE, files.WEIGHTS_DIRECTORY):
            if (directory / name).is_symlink():
                raise InputError(
                    f"{directory / name} is a symbolic link, and writing through it could damage "
                    "another checkpoint; choose another path"
                )
        write_atomically(directory / weights_file, content)
        # Replacing policy.json commits the checkpoint, so the previous weights stay until then.
        with atomic_output_path(directory / files.SETTINGS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(settings, indent=1), "utf-8")
            _verify_checkpoint(directory, temporary_path, policy)
        files.remove_obsolete_files(directory, weights_file)
        if previous and previous["format_version"] == 1:
            files.remove_format_1_weights(directory)


def load(
    path: PathLike,
    *,
    env: EnvironmentLike | None = None,
    network: NetworkBuilder | None = None,
    defence: Defence | None = None,
) -> Policy:
    """Reads a checkpoint. It holds no code, so pass any custom part of the agent again.

    Args:
        path: A checkpoint, or the output directory of `train`.
        env: Replaces the stored environment. A name or a gymnax object keeps the stored
            parameters, unit and `sticky_prob`; an `(environment, params)` pair replaces the
            parameters; a `deep.Environment` replaces all three. Another unit changes the meaning
            of budgets, and not the agent's actions.
        network: The `DQN.network` function that the agent was trained with.
        defence: Replaces the stored defence.

    Returns:
        The policy.

    Raises:
        InputError: If the checkpoint is missing, damaged or of a newer format, or if an argument
            is missing or does not match it.
    """
    directory = Path(path)
    if (directory / "checkpoint" / files.SETTINGS_FILE).is_file():
        directory /= "checkpoint"
    settings_path = directory / files.SETTINGS_FILE
    with prefix_errors(directory):
        if not settings_path.is_file():
            raise InputError("not a checkpoint; pass the directory that train or deep.save wrote")
        settings, arrays = _read_checkpoint(directory.resolve(), settings_path)
        return schema.decode_policy(settings, arrays, env, network, defence)


def _read_previous_settings(directory: Path) -> Settings | None:
    """Returns the settings that a save would replace: None if absent, and empty if damaged."""
    settings_path = directory / files.SETTINGS_FILE
    if settings_path.is_file():
        try:
            settings = json.loads(settings_path.read_bytes())
        except ValueError:
            if files.has_weights(directory):
                return {}
        else:
            if isinstance(settings, dict) and settings.keys() >= schema.REQUIRED_KEYS:
                return settings
    elif not directory.exists() or (directory.is_dir() and not files.has_foreign_files(directory)):
        return None
    raise InputError(f"{directory} exists and is not a checkpoint; choose another path")


def _is_loadable(directory: Path, policy: Policy) -> bool:
    try:
        _verify_checkpoint(directory, directory / files.SETTINGS_FILE, policy)
    except OSError:
        return False
    return True


def _verify_checkpoint(directory: Path, settings_path: Path, policy: Policy) -> None:
    """Loads a checkpoint from disk with the custom parts of `policy`, or raises OSError."""
    try:
        settings, arrays = _read_checkpoint(directory, settings_path)
        env = policy.env if schema.is_custom(settings, "env") else None
        defence = policy.defence if schema.is_custom(settings, "defence") else None
        schema.decode_policy(settings, arrays, env, schema.get_network_builder(policy), defence)
    except InputError as error:
        raise OSError(errno.EIO, f"the checkpoint cannot be read back ({error})") from error


def _read_checkpoint(directory: Path, settings_path: Path) -> tuple[Settings, StoredArrays]:
    """Returns the settings and the arrays by name, after checking their digest."""
    content = settings_path.read_bytes()
    try:
        settings = json.loads(content)
        if (version := settings["format_version"]) > FORMAT_VERSION:
            raise InputError(f"has the newer format {version}; upgrade jaxrl_poison")
        if version == 1:
            arrays = files.read_format_1_weights(directory)
        else:
            arrays = files.read_weights(directory, settings["weights_file"])
        if settings["sha256"] != schema.compute_digest(settings, schema.flatten_arrays(arrays)):
            raise ValueError("sha256 differs from the digest of the settings and weights")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, FileNotFoundError, NotADirectoryError) as error:
        if settings_path.read_bytes() != content:  # A concurrent save replaced the weights.
            return _read_checkpoint(directory, settings_path)
        raise InputError("the checkpoint is damaged; restore a copy, or train again") from error
    return schema.upgrade_settings(settings), arrays
