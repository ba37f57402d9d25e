"""Compares one learner's runs in `simulate` with their exact limits and their controls."""

import functools
from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from jaxrl_poison import tabular
from jaxrl_poison.experiment import Status
from jaxrl_poison.studies.simulate import convergence, step_estimates
from jaxrl_poison.studies.simulate.convergence import QTable, StateVector
from jaxrl_poison.studies.simulate.true_model import TrueModel
from jaxrl_poison.tabular.exact.policy_chain import make_policy_weights


@dataclass(frozen=True)
class Reference:
    """The exact limits that one learner's runs are measured against.

    Attributes:
        learner_name: "q" or "td".
        model: The true model.
        limit: The sweep of the exact limits by `draw`, with the controls first.
        control_count: Number of controls.
    """

    learner_name: str
    model: TrueModel
    limit: xr.Dataset
    control_count: int

    @property
    def mdp(self) -> tabular.MDP:
        """The true model's MDP."""
        return self.model.sparse.mdp

    @property
    def horizon(self) -> float:
        """The true model's horizon H."""
        return self.model.sparse.horizon

    @property
    def table_name(self) -> str:
        """Name of the learned table in a sweep's outputs."""
        return "q" if self.learner_name == "q" else "value"

    @property
    def clean_table(self) -> QTable | StateVector:
        """The exact limit without an attack."""
        return self.limit[self.table_name].values[0]

    @property
    def distribution(self) -> StateVector:
        """TD's stationary distribution, which defines the D-norm."""
        return self.limit["distribution"].values[0]

    @property
    def is_clearly_suboptimal(self) -> Bool[np.ndarray, "states actions"]:
        """Mask of the actions whose gap is at least `CLEAR_GAP * payoff_scale`."""
        return self.model.gaps >= convergence.CLEAR_GAP * self.model.payoff_scale

    @functools.cached_property
    def error_scale(self) -> QTable | float:
        """Denominator of the relative error without an attack."""
        if self.learner_name == "q":
            return convergence.compute_q_scale(
                self.mdp, self.clean_table, self.model.payoff_scale, self.horizon
            )
        return convergence.compute_td_scale(
            self.mdp, self.clean_table, self.distribution, self.model.payoff_scale, self.horizon
        )

    @functools.cached_property
    def q_noise(self) -> QTable:
        """The standard deviation of Q-learning's relative errors, times the root of the steps."""
        scale = np.asarray(self.error_scale)
        variances = step_estimates.compute_target_variances(self.mdp, self.model.values, scale)
        return step_estimates.compute_q_noise(self.mdp, variances, self.horizon)

    @functools.cached_property
    def policy_steps(self) -> float:
        """The estimated steps after which most controls take no clearly suboptimal action."""
        noise = self.q_noise * np.nan_to_num(self.error_scale)
        return step_estimates.estimate_policy_steps(
            self.model.gaps, self.is_clearly_suboptimal, noise
        )

    def estimate_steps(self, learner: tabular.Learner) -> int:
        """Returns the steps of the first attempt."""
        if not isinstance(learner, tabular.TDLambda):
            return step_estimates.estimate_q_steps(
                self.mdp, self.q_noise, self.horizon, self.policy_steps
            )
        if learner.features is not None:
            return convergence.MIN_STEPS
        scale = np.full(self.mdp.shape, self.error_scale)
        variances = step_estimates.compute_target_variances(self.mdp, self.clean_table, scale)
        policy = self.model.optimal_policy if learner.policy is None else learner.policy
        variances = (make_policy_weights(self.mdp, policy) * variances).sum(-1)
        gain = float(self.limit["gain"][0])
        return step_estimates.estimate_td_steps(variances[self.distribution > 0], gain)

    def select_dtype(self) -> str:
        """Returns "float64" if float32 could stall with an error above tolerance or a clear gap."""
        tolerance = convergence.MAX_ERROR / 2 * self.error_scale
        # Where sampling noise hides the gaps, float64 would double the time and resolve nothing.
        if self.learner_name == "q" and self.policy_steps <= convergence.MAX_AUTOMATIC_STEPS:
            tolerance = np.minimum(
                tolerance, np.where(self.is_clearly_suboptimal, self.model.gaps, np.inf)
            )
        can_stall = convergence.needs_float64(self.clean_table, tolerance, self.horizon)
        return "float64" if can_stall else "float32"

    def select_runs[Data: (xr.Dataset, xr.DataArray)](self, data: Data) -> Data:
        """Selects the attacked draws, along the dimension `run`."""
        return data.isel(draw=slice(self.control_count, None)).rename(draw="run")

    def _select_controls(self, data: xr.DataArray) -> xr.DataArray:
        return data.isel(draw=slice(self.control_count)).rename(draw="trajectory")

    def _compute_relative_errors(
        self, learned: Float[np.ndarray, "draws ..."]
    ) -> Float[np.ndarray, " draws"]:
        """Returns each table's distance from its limit, in the norm of the learner's theorem."""
        limits = self.limit[self.table_name].values
        with np.errstate(invalid="ignore", over="ignore"):
            if self.learner_name == "td":
                errors, shifts = (
                    convergence.compute_d_norm(limits - other, self.distribution)
                    for other in (learned, self.clean_table)
                )
                return errors / np.maximum(self.error_scale, shifts)
            # One draw at a time, since the tables of all draws can take gigabytes.
            pairs, errors = np.flatnonzero(self.mdp.available), np.empty(len(limits))
            clean, scale = self.clean_table.take(pairs), np.take(self.error_scale, pairs)
            for draw, (table, limit) in enumerate(zip(learned, limits, strict=True)):
                limit = limit.take(pairs)
                shift = np.abs(limit - clean).max()
                errors[draw] = (np.abs(table.take(pairs) - limit) / np.maximum(scale, shift)).max()
            return errors

    def _compare_policies(
        self, learned: xr.Dataset, is_failed: xr.DataArray
    ) -> dict[str, xr.DataArray]:
        """Returns the variables that describe Q-learning's greedy policy and visits, by draw."""
        greedy_pairs = np.arange(self.mdp.num_states), learned["policy"].values
        masks = {
            "suboptimal": self.model.gaps > 0,
            "clearly_suboptimal": self.is_clearly_suboptimal,
        }
        return {
            **{
                name: is_failed | (mask[greedy_pairs] & ~self.mdp.terminal).any(-1)
                for name, mask in masks.items()
            },
            "policy": learned["policy"],
            "unvisited": learned["unvisited"],
        }

    def _judge_controls(
        self, policies: xr.DataArray, is_failed: xr.DataArray
    ) -> dict[str, xr.DataArray]:
        """Returns how far the controls' policies are from optimal, and the steps that they need."""
        is_wrong = self.is_clearly_suboptimal[np.arange(self.mdp.num_states), policies.values]
        counts = (is_wrong & ~self.mdp.terminal).sum(-1)
        regrets = np.array([self.model.compute_regret(policy) for policy in policies.values])
        return {
            "q_control_clearly_suboptimal_states": xr.DataArray(counts, dims="trajectory"),
            "q_control_regret": xr.where(self._select_controls(is_failed), np.inf, regrets),
            "q_policy_steps": xr.DataArray(self.policy_steps),
        }

    def compare_runs(self, learned: xr.Dataset) -> xr.Dataset:
        """Compares learned tables with their limits. A failed run counts as the worst case.

        Args:
            learned: The learner's sweep, with the same draws as `limit`.

        Returns:
            The learner's variables in the study's results, by `run` and `trajectory`.
        """
        prefix, table_name, limit = self.learner_name, self.table_name, self.limit
        status = np.maximum(learned["status"], limit["status"])
        is_failed, is_limit_failed = status != Status.OK, limit["status"] != Status.OK
        errors = self._compute_relative_errors(learned[table_name].values)
        learned_variables = {
            "curve": learned["curve"],
            "relative_error": xr.where(is_failed, np.inf, errors),
            "status": status,
        }
        limit_variables = {"limit_score": limit["score"]}
        constants = {"error_scale": limit[table_name].isel(draw=0).copy()}
        constants["error_scale"].values[...] = self.error_scale
        if self.learner_name == "q":
            learned_variables |= self._compare_policies(learned, is_failed)
            limit_variables["limit_policy"] = limit["policy"]
            limit_variables["limit_policy_changed"] = limit["policy_changed"] | is_limit_failed
            limit_variables["limit_regret"] = limit["regret"].where(~is_limit_failed, np.inf)
        else:
            names = ("learned", "distribution", "gain")
            constants |= {name: limit[name].isel(draw=0) for name in names}
            if "weights" in learned:
                learned_variables["weights"] = learned["weights"]
                limit_variables["limit_weights"] = limit["weights"]

        variables = {
            table_name: self.select_runs(learned[table_name]),
            f"{table_name}_limit": self.select_runs(limit[table_name]),
            f"{table_name}_control": self._select_controls(learned[table_name]),
            f"{table_name}_clean": limit[table_name].isel(draw=0),
            f"{prefix}_clean_score": limit["score"].isel(draw=0),
        }
        for name, data in (learned_variables | limit_variables).items():
            variables[f"{prefix}_{name}"] = self.select_runs(data)
        for name, data in learned_variables.items():
            variables[f"{prefix}_control_{name}"] = self._select_controls(data)
        variables |= {f"{prefix}_{name}": data for name, data in constants.items()}
        if self.learner_name == "q":
            variables |= self._judge_controls(variables["q_control_policy"], is_failed)
        if self.learner_name == "td":
            variables["terminal"] = xr.DataArray(self.mdp.terminal, dims="state")
        return xr.Dataset(variables)
