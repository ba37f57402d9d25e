"""Reads the zip files of Stable-Baselines3: DQN, A2C, PPO, SAC, TD3 and DDPG with `MlpPolicy`."""

import base64
import io
import json
import re
import zipfile
from typing import Any

import numpy as np

from jaxrl_poison.deep.importers.agent import (
    ActionBounds,
    ImportedAgent,
    Network,
    check_all_used,
    pop_dense,
    pop_network,
    pop_sequential,
)
from jaxrl_poison.deep.importers.files import read_member, reject_corrupt_data
from jaxrl_poison.deep.importers.normalisation import NormalisationEvidence
from jaxrl_poison.deep.importers.pickles import convert_to_array, parse_pickle
from jaxrl_poison.deep.importers.torch_files import StateDict, read_state_dicts
from jaxrl_poison.errors import InputError, format_items

type _Json = dict[str, Any]

_ACTIVATIONS = {
    "ReLU": "relu",
    "Tanh": "tanh",
    "ELU": "elu",
    "LeakyReLU": "leaky_relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_ON_POLICY_MODULE = "stable_baselines3.common.policies"
_TRAINING_TENSORS = re.compile(r"(q_net|actor|critic)_target\.")
_GSDE_EPSILON = 1e-6


def read_sb3_agent(archive: zipfile.ZipFile) -> ImportedAgent:
    """Reads an agent that `model.save` wrote.

    Raises:
        InputError: If the archive is corrupt, or the architecture is unsupported.
    """
    with reject_corrupt_data("a zip that Stable-Baselines3 saved"):
        data = json.loads(read_member(archive, "data"))
        (tensors,) = read_state_dicts(read_member(archive, "policy.pth"))
        settings = data.get("policy_kwargs") or {}
        _check_spaces(data)
        extractor = settings.get("features_extractor_class", "FlattenExtractor")
        if not re.fullmatch(
            r"(<class 'stable_baselines3\.[\w.]+)?FlattenExtractor('>)?", extractor
        ):
            raise InputError(
                f"unsupported architecture: features_extractor_class={extractor!r:.100}; only "
                "MlpPolicy with its default extractor is imported"
            )
        readers = {
            _ON_POLICY_MODULE: _read_actor_critic,
            "stable_baselines3.dqn.policies": _read_dqn,
            "stable_baselines3.sac.policies": _read_sac,
            "stable_baselines3.td3.policies": _read_td3,
        }
        # A subclass can compute anything with the same tensors.
        if (module := data["policy_class"]["__module__"]) not in readers:
            raise InputError(
                f"unsupported architecture: the policy's class is from {module!r:.80}, and only "
                "the MlpPolicy of DQN, A2C, PPO, SAC, TD3 and DDPG is imported; export it to ONNX"
            )
        if any(".cnn." in name for name in tensors):
            raise InputError("unsupported architecture: CnnPolicy; only MlpPolicy is imported")
        agent = readers[module](tensors, settings, data)
        check_all_used(tensors, _TRAINING_TENSORS)
        is_scaled = settings.get("normalize_images", True) and _is_image(data["observation_space"])
        return agent._replace(
            action_bounds=_parse_bounds(data["action_space"]),
            input_scale=1 / 255 if is_scaled else 1.0,
            evidence=_find_evidence(data, is_on_policy=module == _ON_POLICY_MODULE),
        )


def _read_dqn(tensors: StateDict, settings: _Json, data: _Json) -> ImportedAgent:
    return ImportedAgent(
        pop_network(tensors, "q_net.q_net", _get_activation(settings, "relu")), "q"
    )


def _read_actor_critic(tensors: StateDict, settings: _Json, data: _Json) -> ImportedAgent:
    shared = pop_sequential(tensors, "mlp_extractor.shared_net")  # Before version 1.8.
    actor, critic = (
        Network.from_layers(
            [*shared, *pop_sequential(tensors, f"mlp_extractor.{body}"), pop_dense(tensors, head)],
            _get_activation(settings, "tanh"),
        )
        for body, head in (("policy_net", "action_net"), ("value_net", "value_net"))
    )
    if _get_space_type(data["action_space"]) == "Discrete":
        return ImportedAgent(actor, "categorical", (critic,))
    agent = ImportedAgent(actor, "gaussian", (critic,), squash=bool(settings.get("squash_output")))
    log_std = tensors.pop("log_std")
    if log_std.ndim == 1:
        return agent._replace(std="constant", log_std=log_std)
    return agent._replace(std="sde", log_std=_convert_gsde(log_std, actor, settings))


def _read_sac(tensors: StateDict, settings: _Json, data: _Json) -> ImportedAgent:
    is_mean_clipped = "actor.mu.0.weight" in tensors  # `mu` is then a Sequential with a Hardtanh.
    layers = pop_sequential(tensors, "actor.latent_pi")
    layers.append(pop_dense(tensors, "actor.mu.0" if is_mean_clipped else "actor.mu"))
    actor = Network.from_layers(layers, _get_activation(settings, "relu"))
    agent = _add_action_critics(actor, tensors, settings)
    if "actor.log_std" not in tensors:
        return agent._replace(std="clipped", log_std=pop_dense(tensors, "actor.log_std"))
    return agent._replace(
        mean_limit=float(settings.get("clip_mean", 2.0)) if is_mean_clipped else None,
        std="sde",
        log_std=_convert_gsde(tensors.pop("actor.log_std"), actor, settings),
    )


def _read_td3(tensors: StateDict, settings: _Json, data: _Json) -> ImportedAgent:
    actor = pop_network(tensors, "actor.mu", _get_activation(settings, "relu"))
    return _add_action_critics(actor, tensors, settings)


def _add_action_critics(actor: Network, tensors: StateDict, settings: _Json) -> ImportedAgent:
    critics: list[Network] = []
    while layers := pop_sequential(tensors, f"critic.qf{len(critics)}"):
        critics.append(Network.from_layers(layers, _get_activation(settings, "relu")))
    return ImportedAgent(actor, "gaussian", tuple(critics), critic_actions="scaled", squash=True)


def _convert_gsde(log_std: np.ndarray, actor: Network, settings: _Json) -> np.ndarray:
    """Applies `use_expln` and `full_std`, and returns a `[latent, actions]` matrix."""
    if settings.get("use_expln"):
        log_std = np.where(log_std > 0, np.log1p(np.log1p(abs(log_std) + _GSDE_EPSILON)), log_std)
    return np.broadcast_to(log_std, actor.layers[-1].kernel.shape)


def _get_activation(settings: _Json, default: str) -> str:
    if (description := settings.get("activation_fn")) is None:
        if ":serialized:" in settings and set(settings) <= {":type:", ":serialized:"}:
            raise InputError("policy_kwargs has no readable entries; save the agent again")
        return default
    match = re.fullmatch(r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", description)
    if not match or match[1] not in _ACTIVATIONS:
        raise InputError(
            f"unsupported architecture: activation_fn={description!r:.100}; the supported classes "
            f"are {format_items(list(_ACTIVATIONS))}"
        )
    return _ACTIVATIONS[match[1]]


def _get_space_type(space: _Json) -> str:
    return space[":type:"].removesuffix("'>").rpartition(".")[2]


def _check_spaces(data: _Json) -> None:
    if _get_space_type(data["observation_space"]) == "Dict":
        raise InputError("unsupported architecture: MultiInputPolicy; only MlpPolicy is imported")
    if (kind := _get_space_type(data["action_space"])) not in ("Discrete", "Box"):
        raise InputError(f"the agent has {kind!r:.40} actions; only Discrete and Box are imported")


def _parse_bounds(space: _Json) -> ActionBounds | None:
    """Returns a Box's flat bounds, unless NumPy abbreviated their text."""
    texts = [str(space.get(name, "...")) for name in ("low", "high")]
    if any("..." in text for text in texts):
        return None
    low, high = (np.array(re.sub(r"[][]", " ", text).split(), float) for text in texts)
    return low, high


def _is_image(space: _Json) -> bool:
    """Returns whether SB3's `is_image_space` holds, in which case it divides by 255."""
    low, high = (set(re.findall(r"\d+", str(space.get(name)))) for name in ("low", "high"))
    shape = space.get("_shape", space.get("shape")) or ()
    return len(shape) == 3 and space.get("dtype") == "uint8" and (low, high) == ({"0"}, {"255"})


def _find_evidence(data: _Json, is_on_policy: bool) -> NormalisationEvidence:
    """Infers from the last observations of training whether `VecNormalize` was used.

    On-policy algorithms store `_last_original_obs` only behind that wrapper. Off-policy ones always
    do: behind it, it is `_last_obs` before normalisation, and otherwise the step before.
    """
    if data.get("_last_original_obs") is None:
        return NormalisationEvidence("unknown" if data.get("_last_obs") is None else "unused")
    if is_on_policy:
        return NormalisationEvidence("used", "its file has _last_original_obs")
    try:
        with reject_corrupt_data("an array"):
            raw, received = (_parse_array(data[key]) for key in ("_last_original_obs", "_last_obs"))
    except InputError:
        return NormalisationEvidence()
    if raw.shape != received.shape or _get_space_type(data["observation_space"]) != "Box":
        return NormalisationEvidence()
    if _has_other_domain(raw, received, _parse_bounds(data["observation_space"])):
        reason = "_last_obs in its file is no raw observation"
        return NormalisationEvidence("used", reason, (raw, received))
    return NormalisationEvidence(example=(raw, received))


def _parse_array(entry: _Json) -> np.ndarray:
    array = convert_to_array(parse_pickle(io.BytesIO(base64.b64decode(entry[":serialized:"]))))
    return array.reshape(len(array), -1)


def _has_other_domain(raw: np.ndarray, received: np.ndarray, bounds: ActionBounds | None) -> bool:
    """Returns whether `received` lacks a property of raw observations that `raw` has."""

    def is_within_bounds(values: np.ndarray) -> bool:
        if bounds is None:
            return True
        return bool(np.allclose(values, values.clip(*bounds), rtol=1e-5))

    def find_unit_circles(values: np.ndarray) -> np.ndarray:
        """Marks the adjacent features that are the cosine and sine of an angle."""
        return (abs(np.hypot(values[:, :-1], values[:, 1:]) - 1) < 1e-6).all(0)

    # A feature of exactly 1 beside a small one would pass for an angle.
    is_angle = find_unit_circles(raw) & ~np.isin(abs(raw[:, :-1]), (0, 1)).all(0)
    is_angle &= ~np.isin(abs(raw[:, 1:]), (0, 1)).all(0)
    return (
        raw.dtype != received.dtype
        or (is_within_bounds(raw) and not is_within_bounds(received))
        or bool((is_angle & ~find_unit_circles(received)).any())
    )
