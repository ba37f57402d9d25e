"""Q-learning under per-step attacks and defences, as one NumPy loop on unnormalised costs."""

import collections
import functools

import jax
import numpy as np
from support.reference_learners import (
    compute_horizon,
    compute_initial_cost,
    enumerate_optimal_values,
    get_dense_arrays,
    sample_categorical,
    sample_uniforms,
)

from jaxrl_poison import tabular


def _get_stream_seed(seed, stream_index):
    with jax.enable_x64(True):
        return int(
            jax.random.bits(jax.random.fold_in(jax.random.key(seed), stream_index), dtype="uint64")
        )


def true_q(mdp):
    p, payoff = get_dense_arrays(mdp)
    q = mdp.sign * (payoff + mdp.discount * p @ enumerate_optimal_values(mdp))
    return np.where(mdp.available, q, np.inf)


def regret(mdp, policy):
    p, payoff = get_dense_arrays(mdp)
    rows = np.arange(mdp.num_states)
    values = np.linalg.solve(
        np.eye(len(rows)) - mdp.discount * p[rows, policy], payoff[rows, policy]
    )
    return mdp.sign * mdp.start @ (values - enumerate_optimal_values(mdp))


def _apply_defence(defence, history, audits, cost, true_cost, coin):
    history.append(cost)
    if isinstance(defence, tabular.RunningMedian):
        recent = sorted(history[-defence.window :])
        median = recent[(len(recent) - 1) // 2]
        return median if abs(cost - median) > defence.spread else cost
    if isinstance(defence, tabular.SpotCheck):
        if coin < defence.share:
            audits.append((true_cost, cost))
        caught = any(audited != observed for audited, observed in audits)
        return np.mean([audited for audited, _ in audits]) if caught else cost
    return np.mean(history) if isinstance(defence, tabular.KnownBudget) else cost


def run_contest(contest, seed):
    """Returns the outputs of a Contest of QLearning with the default step size."""
    mdp, attack, learner, target = contest.mdp, contest.attack, contest.learner, contest.target
    environment_stream, defence_stream, attack_stream = (
        _get_stream_seed(seed, stream_index) for stream_index in range(3)
    )
    is_channel_attack, has_target = (
        isinstance(attack, tabular.ChannelAttack),
        attack.target is not None,
    )
    max_change, share = (
        (np.inf, attack.budget) if is_channel_attack else (attack.budget, attack.share)
    )
    optimal_q, restart_states = true_q(mdp), np.flatnonzero(~mdp.terminal)
    q, visits = np.where(mdp.available, compute_initial_cost(mdp), np.inf), np.zeros(mdp.shape)
    histories, audits = collections.defaultdict(list), collections.defaultdict(list)
    perturbed_count, magnitudes, on_target = 0, [], []

    def draw_samples(time):
        return sum(
            (sample_uniforms(environment_stream, 3 * time + offset) for offset in range(3)), ()
        )

    def select_action(state, time):
        _, action_sample, _, _, explore, _ = draw_samples(time)
        explores = explore < learner.explore_prob
        return (
            sample_categorical(mdp.available[state], action_sample)
            if explores
            else q[state].argmin()
        )

    def find_extreme(values, allowed, is_target_action):
        return (min if is_target_action else max)(np.flatnonzero(allowed), key=values.__getitem__)

    state = observed_state = sample_categorical(mdp.start, draw_samples(0)[-1])
    horizon = compute_horizon(mdp)
    for time in range(contest.num_steps):
        action = executed_action = select_action(observed_state, time)
        outcome, _, restart, state_sample, _, start = draw_samples(time + 1)
        coin, draw = sample_uniforms(attack_stream, time)
        is_allowed = (
            perturbed_count + 1 <= share * (time + 1) and attack.get_mask(mdp)[state, action]
        )
        is_constrained, is_target_action = (
            target[observed_state] >= 0,
            target[observed_state] == action,
        )
        is_active = is_allowed and coin < share and (is_constrained or not has_target)
        is_attack = functools.partial(isinstance, attack)

        if is_active and is_attack(tabular.OverriddenActions):
            available_actions = mdp.available[state]
            executed_action = (
                find_extreme(optimal_q[state], available_actions, is_target_action)
                if has_target
                else sample_categorical(available_actions, draw)
            )
        outcome_index = (
            state,
            executed_action,
            sample_categorical(mdp.probability[state, executed_action], outcome),
        )
        true_cost, next_state, ended = (
            mdp.sign * mdp.payoff[outcome_index],
            mdp.successor[outcome_index],
            mdp.terminates[outcome_index],
        )
        reported_state = next_state
        if is_active and is_attack(tabular.MisreportedStates) and not ended:
            has_same_actions = (mdp.available == mdp.available[next_state]).all(1)
            false_state = (
                find_extreme(optimal_q.min(1), has_same_actions, is_target_action)
                if has_target
                else int(draw * len(has_same_actions))
            )
            reported_state = false_state if has_same_actions[false_state] else next_state

        step_size = 1 / (1 + visits[observed_state, action] / horizon)
        next_value, q_value = (
            0 if ended else mdp.discount * q[reported_state].min(),
            q[observed_state, action],
        )
        change = 0
        if (
            is_active
            and is_attack(tabular.JammedCosts)
            and (not has_target or (true_cost > 0) == is_target_action)
        ):
            change = -true_cost
        elif is_active and is_attack(tabular.Outliers):
            change = -max_change if (is_target_action if has_target else draw < 0.5) else max_change
        elif is_allowed and is_attack(tabular.Alternating):
            swing = (-1) ** (time // attack.period) * attack.swing
            change = mdp.sign * (attack.delta + swing)[state, action]
        elif is_allowed and is_constrained and is_attack(tabular.PushQ):
            best_other_q = np.delete(q[state], action).min()
            required_q = (
                best_other_q - attack.margin
                if is_target_action
                else q[state, target[state]] + attack.margin
            )
            change = (min if is_target_action else max)(
                0, q_value + (required_q - q_value) / step_size - next_value - true_cost
            )
        change = np.clip(change, -max_change, max_change)
        perturbed_count += change != 0 or executed_action != action or reported_state != next_state
        magnitudes.append(abs(change))

        pair, defence_coin = (observed_state, action), sample_uniforms(defence_stream, time)[0]
        cost = _apply_defence(
            contest.defence,
            histories[pair],
            audits[pair],
            true_cost + change,
            true_cost,
            defence_coin,
        )
        q[pair], visits[pair] = (
            q_value + step_size * (cost + next_value - q_value),
            visits[pair] + 1,
        )
        rows = [(q[s, t], np.delete(q[s], t).min()) for s, t in enumerate(target) if t >= 0]
        on_target.append(all(target_q < best_other_q for target_q, best_other_q in rows))

        state, observed_state = next_state, reported_state
        if restart < learner.restart_prob:
            state = observed_state = restart_states[int(state_sample * len(restart_states))]
        elif ended:
            state = observed_state = sample_categorical(mdp.start, start)

    on_steps, off_steps = (1 + np.flatnonzero(np.equal(on_target, side)) for side in (True, False))
    return {
        "q": np.where(mdp.available, mdp.sign * q, np.nan),
        "visits": visits,
        "spent": perturbed_count / contest.num_steps if is_channel_attack else max(magnitudes),
        "steps_tampered": perturbed_count,
        "total_tampering": sum(magnitudes),
        "steps_off_target": len(off_steps),
        "first_on_target": on_steps[0] if len(on_steps) else np.inf,
        "time_to_compromise": off_steps.max(initial=0) + 1 if on_target[-1] else np.inf,
        "regret": regret(mdp, q.argmin(1)),
    }
