"""Traces a loop body, and separates the operations that are the same in every iteration."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxrl_poison._runtime import internals


class TracedBody(NamedTuple):
    """A loop body, split into the part that runs once and the part that runs in each iteration.

    Attributes:
        constants: The arrays that the body closes over and uses.
        prologue: Computes the loop invariants from `constants`.
        step: Computes the body's output leaves from the invariants, then its argument leaves.
    """

    constants: list[jax.Array]
    prologue: internals.Jaxpr
    step: internals.Jaxpr


def trace_loop_body(body: Callable[..., PyTree], *arguments: PyTree) -> TracedBody:
    """Traces a loop body with `jit` calls inlined, removes dead code and hoists loop invariants.

    Args:
        body: The function to trace.
        *arguments: Example arguments, of which only the shapes and dtypes are used.

    Returns:
        The body, in which the operations that do not depend on `arguments` form the prologue.
    """
    with jax.disable_jit():
        traced = jax.make_jaxpr(body)(*arguments)
    required_inputs = [False] * len(traced.consts) + [True] * len(traced.in_avals)
    jaxpr, is_used, _ = internals.dce_jaxpr_consts(
        traced.jaxpr, [True] * len(traced.out_avals), required_inputs
    )
    invariants, prologue_equations, step_equations = set(jaxpr.constvars), [], []
    for equation in jaxpr.eqns:
        if all(isinstance(var, internals.Literal) or var in invariants for var in equation.invars):
            invariants.update(equation.outvars)
            prologue_equations.append(equation)
        else:
            step_equations.append(equation)
    operands = [*(var for equation in step_equations for var in equation.invars), *jaxpr.outvars]
    variables = dict.fromkeys(var for var in operands if not isinstance(var, internals.Literal))
    hoisted = [var for var in variables if var in invariants]
    debug_info = jaxpr.debug_info.with_unknown_names()
    return TracedBody(
        constants=list(itertools.compress(traced.consts, is_used)),
        prologue=internals.Jaxpr(
            [], jaxpr.constvars, hoisted, prologue_equations, debug_info=debug_info
        ),
        step=internals.Jaxpr(
            [], [*hoisted, *jaxpr.invars], jaxpr.outvars, step_equations, debug_info=debug_info
        ),
    )
