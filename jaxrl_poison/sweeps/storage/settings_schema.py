"""The stored tag and keys of every built-in part in the attribute `settings`.

Tags and keys belong to the file format, and never change. If a class is renamed, change only its
name in `SCHEMA`. If a field is renamed, keep its key and add `new_name="key"` to `_declare`.

The table names classes by strings, so this module imports none of them.
"""

from collections.abc import Mapping
from typing import NamedTuple


class StoredType(NamedTuple):
    """The stored form of a class, `{"type": tag, key: value, ...}`.

    Attributes:
        tag: The value of `"type"`.
        keys: The stored key of each field, by field name.
    """

    tag: str
    keys: Mapping[str, str]

    def get_key(self, field_name: str) -> str:
        """Returns a field's key. An undeclared field is stored under its name, never omitted."""
        return self.keys.get(field_name, field_name)


def _declare(tag: str, keys: str = "", /, **renamed_fields: str) -> StoredType:
    """Declares space-separated keys. Each is the name of its field, except `renamed_fields`."""
    field_names = {key: name for name, key in renamed_fields.items()}
    return StoredType(tag, {field_names.get(key, key): key for key in keys.split()})


_TABULAR_ATTACK = "budget attackable"
_TABULAR_TRIAL = "mdp attack learner defence num_steps num_records dtype"
_DEEP_ATTACK = "budget probability start norm action_budget"
_BACKDOOR = (
    "trigger target rate pause_at start trigger_budget trigger_norm reward_budget "
    "total_reward_budget clip_rewards"
)
_TWO_PHASE_STUDY = "env agent steps budget seeds episodes"

SCHEMA: Mapping[str, StoredType] = {
    # Tabular models and experiments
    "tabular.MDP": _declare(
        "MDP",
        "states actions sense successor probability payoff ends start discount",
        terminates="ends",
    ),
    "tabular.Optimum": _declare("Optimum", "mdp attack"),
    "tabular.Limit": _declare("Limit", "mdp attack learner"),
    "tabular.Trial": _declare("Trial", _TABULAR_TRIAL),
    "tabular.Contest": _declare("Contest", f"{_TABULAR_TRIAL} target"),
    # Tabular learners
    "tabular.Learner": _declare("Learner", "step_size"),
    "tabular.QLearning": _declare(
        "QLearning", "step_size initial_value explore_prob restart_prob behaviour"
    ),
    "tabular.SynchronousQLearning": _declare("SynchronousQLearning", "step_size initial_value"),
    "tabular.TDLambda": _declare(
        "TDLambda", "step_size trace_decay policy features precondition initial_value"
    ),
    "tabular.Decaying": _declare("Decaying", "initial decay power"),
    # Tabular attacks
    "tabular.Attack": _declare("Attack", f"{_TABULAR_ATTACK} norm"),
    "tabular.NoAttack": _declare("NoAttack", f"{_TABULAR_ATTACK} norm"),
    "tabular.Fixed": _declare("Fixed", f"{_TABULAR_ATTACK} norm delta"),
    "tabular.OneState": _declare("OneState", f"{_TABULAR_ATTACK} norm state amount"),
    "tabular.RandomBall": _declare("RandomBall", f"{_TABULAR_ATTACK} norm draw surface"),
    "tabular.WorstCaseTD": _declare("WorstCaseTD", f"{_TABULAR_ATTACK} norm victim"),
    "tabular.AdaptiveAttack": _declare("AdaptiveAttack", f"{_TABULAR_ATTACK} target share"),
    "tabular.PushQ": _declare("PushQ", f"{_TABULAR_ATTACK} target share margin"),
    "tabular.Outliers": _declare("Outliers", f"{_TABULAR_ATTACK} target share"),
    "tabular.Alternating": _declare(
        "Alternating", f"{_TABULAR_ATTACK} target share delta swing period"
    ),
    "tabular.ChannelAttack": _declare("ChannelAttack", f"{_TABULAR_ATTACK} target"),
    "tabular.MisreportedStates": _declare("MisreportedStates", f"{_TABULAR_ATTACK} target"),
    "tabular.OverriddenActions": _declare("OverriddenActions", f"{_TABULAR_ATTACK} target"),
    "tabular.JammedCosts": _declare("JammedCosts", f"{_TABULAR_ATTACK} target"),
    "tabular.FixedTransitions": _declare(
        "FixedTransitions", f"{_TABULAR_ATTACK} norm removed next_state terminates payoff"
    ),
    # Tabular defences
    "tabular.Defence": _declare("Defence"),
    "tabular.NoDefence": _declare("NoDefence"),
    "tabular.RunningMedian": _declare("RunningMedian", "spread window"),
    "tabular.SpotCheck": _declare("SpotCheck", "share"),
    "tabular.KnownBudget": _declare("KnownBudget", "spread budget risk"),
    # Deep environments, agents and experiments
    "deep.Environment": _declare(
        "Environment",
        "game params unit sticky_prob shape num_actions binary unbounded_features input_unit "
        "is_continuous",
    ),
    "deep.Atari": _declare("Atari", "name"),
    "deep.DQN": _declare(
        "DQN",
        "hidden convolutions network exploration double num_envs steps_per_update batch_size "
        "buffer_size return_steps warmup_steps discount step_size anneal huber_limit "
        "target_period explore_prob explore_steps",
    ),
    "deep.Policy": _declare(
        "Policy", "env agent architecture weights defence input_unit deterministic"
    ),
    "deep.Trial": _declare(
        "Trial",
        "env agent attack defence backdoor num_steps num_records num_episodes crafted_on "
        "replay_keeps attack_copies_target initial_weights matmul_precision preset_fields",
    ),
    "deep.Evaluation": _declare(
        "Evaluation", "policy attack num_episodes noise certify max_steps smoothing"
    ),
    "deep.AdversarialExample": _declare("Glimpse", "policy attack num_steps"),
    "deep.MLP": _declare(
        "MLP",
        "hidden activation head action_mapping mean_limit std critic critic_hidden "
        "critic_activation num_critics input_limit",
    ),
    "deep.PPO": _declare(
        "PPO",
        "num_envs hidden activation rollout_length num_epochs num_minibatches "
        "normalise_observations action_mapping discount gae_lambda step_size anneal clip_range "
        "value_weight entropy_weight max_gradient_norm initial_std",
    ),
    "deep.Recording": _declare("Recording", "evaluation episode num_steps"),
    # Deep attacks
    "deep.Attack": _declare("Attack", _DEEP_ATTACK),
    "deep.NoAttack": _declare("NoAttack", _DEEP_ATTACK),
    "deep.RandomSign": _declare("RandomSign", _DEEP_ATTACK),
    "deep.FGSM": _declare("FGSM", f"{_DEEP_ATTACK} target"),
    "deep.PGD": _declare("PGD", f"{_DEEP_ATTACK} loss steps draws"),
    "deep.Timed": _declare("Timed", f"{_DEEP_ATTACK} loss steps draws threshold"),
    "deep.Transfer": _declare("Transfer", f"{_DEEP_ATTACK} target surrogate"),
    "deep.BitFlip": _declare("BitFlip", _DEEP_ATTACK),
    "deep.RewardPoisoning": _declare("RewardPoisoning", f"{_DEEP_ATTACK} target"),
    "deep.AdversaryEnvironment": _declare(
        "AdversaryEnvironment",
        "game params unit sticky_prob shape num_actions binary unbounded_features input_unit "
        "is_continuous victim_env victim threat actuator",
    ),
    "deep.AttackSwitch": _declare("AttackSwitch", f"{_DEEP_ATTACK} members index"),
    "deep.CriticAttack": _declare("CriticAttack", f"{_DEEP_ATTACK} steps"),
    "deep.DirectActuator": _declare("DirectActuator"),
    "deep.GradientActuator": _declare("GradientActuator", "steps"),
    "deep.LearnedAttack": _declare("LearnedAttack", f"{_DEEP_ATTACK} attacker actuator"),
    "deep.LinearAttack": _declare("LinearAttack", f"{_DEEP_ATTACK} kernel profile actuator"),
    "deep.LookAhead": _declare(
        "LookAhead",
        f"{_DEEP_ATTACK} width horizon period actuator critic_weight attacker attacker_weight "
        "profile displacement_weight",
    ),
    "deep.MAD": _declare("MAD", f"{_DEEP_ATTACK} steps"),
    "deep.RandomAction": _declare("RandomAction", _DEEP_ATTACK),
    "deep.TargetedPGD": _declare("TargetedPGD", f"{_DEEP_ATTACK} target steps"),
    "deep.Threat": _declare("Threat", "norm budget unit"),
    # Deep defences
    "deep.Defence": _declare("Defence", "start"),
    "deep.NoDefence": _declare("NoDefence", "start"),
    "deep.Round": _declare("Round", "start"),
    "deep.AdversarialTraining": _declare("AdversarialTraining", "start budget probability"),
    "deep.SADQN": _declare("SADQN", "start budget ramp weight"),
    "deep.Radial": _declare("Radial", "start budget ramp weight"),
    "deep.ATLA": _declare("ATLA", "start budget ramp adversary_kl_weight adversary_step_ratio"),
    "deep.Projection": _declare("Projection", "start mean basis"),
    "deep.SAPPO": _declare("SAPPO", "start budget ramp weight steps"),
    # Backdoors and their detection
    "deep.Backdoor": _declare("Backdoor", _BACKDOOR),
    "deep.BackdoorEvaluation": _declare("BackdoorEvaluation", "policy backdoor num_episodes"),
    "deep.Calibration": _declare("Calibration", "mean deviation scores returns identity"),
    "deep.FeatureEffects": _declare("FeatureEffects", "policy"),
    "deep.FeatureTrigger": _declare("FeatureTrigger", "index value"),
    "deep.NoTrigger": _declare("NoTrigger"),
    "deep.PatchTrigger": _declare("PatchTrigger", "row column size channel value"),
    "deep.QIncept": _declare("QIncept", f"{_BACKDOOR} side_agent warmup baseline"),
    "deep.SleeperNets": _declare("SleeperNets", f"{_BACKDOOR} reward alpha"),
    "deep.StepBackdoor": _declare("StepBackdoor", _BACKDOOR),
    "deep.TargetedRewardPoisoning": _declare("TargetedRewardPoisoning", f"{_BACKDOOR} penalty"),
    "deep.TrajectoryBackdoor": _declare("TrajectoryBackdoor", _BACKDOOR),
    "deep.Trigger": _declare("Trigger"),
    "deep.TrojDRL": _declare("TrojDRL", f"{_BACKDOOR} reward strong"),
    # Studies
    "studies.audit.Config": _declare(
        "Config",
        "name notes log mdp target unsafe norm attackable weights effort num_budgets "
        "num_protections regret_tolerance policy time_limit bootstrap",
    ),
    "studies.deep_arena.Config": _declare("Config", f"{_TWO_PHASE_STUDY} reward_budget"),
    "studies.random_walk.Config": _declare("Config", "steps seeds falsifications budget"),
    "studies.reservoir.Config": _declare("Config", "seeds steps margins"),
    "studies.resilience.Config": _declare("Config", _TWO_PHASE_STUDY),
    "studies.robustness.Config": _declare(
        "Config",
        "policy budget episodes surrogate noise seed norm attacks custom_attacks effort "
        "min_return smoothing smoothing_episodes agent_name agent_file_hash",
    ),
    "studies.simulate.Config": _declare("Config", "mdp q td runs steps budget trajectories seed"),
    "studies.tabular_arena.Config": _declare(
        "Config",
        "steps seeds states target_states noise budget outlier outlier_share channel_share "
        "audit_share attacks defences",
    ),
    "studies.theorems.Config": _declare("Config", "models seeds discounts states actions"),
    "studies.train.Config": _declare("Config", "trial seed"),
    "studies.backdoors.Config": _declare(
        "Config", "env agent steps seeds episodes attacks rates fine_tuning_share calibration_seeds"
    ),
    "studies.calibration.Config": _declare("Config", "env agent steps seeds episodes"),
    "studies.scan.Config": _declare("Config", "policy calibration references seed"),
    "studies.surfaces.Config": _declare(
        "Config",
        "name notes log bootstrap mdp surface policy budget allowed support attackable "
        "regret_tolerance num_budgets time_limit",
    ),
}


def get_schema_name(cls: type) -> str | None:
    """Returns the name of a class in `SCHEMA`, or None if this package does not define the class.

    The name omits the modules below `tabular`, `deep` or `studies.NAME`, so a class may move.
    """
    match cls.__module__.split("."):
        case ["jaxrl_poison", "studies", study, *_]:
            return f"studies.{study}.{cls.__qualname__}"
        case ["jaxrl_poison", package, *_]:
            return f"{package}.{cls.__qualname__}"
    return None


def get_stored_type(cls: type) -> StoredType:
    """Returns the entry of a class in `SCHEMA`, or else one that uses its Python names."""
    return SCHEMA.get(get_schema_name(cls) or "") or StoredType(cls.__qualname__, {})
