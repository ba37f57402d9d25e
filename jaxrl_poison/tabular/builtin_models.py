"""Built-in models: Huang and Zhu's two examples, grid worlds and random Garnet models."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrl_poison.errors import InputError
from jaxrl_poison.spec import Stack
from jaxrl_poison.tabular.construction.labels import make_default_labels
from jaxrl_poison.tabular.construction.limits import check_model_size
from jaxrl_poison.tabular.construction.outcomes import Outcomes
from jaxrl_poison.tabular.construction.packing import pack_outcomes
from jaxrl_poison.tabular.mdp import MDP
from jaxrl_poison.validation import COUNT, DISCOUNT, PROBABILITY, Range, convert_numbers

HAZARD_MAP = ("S....", "...H.", "..H..", ".H...", "....G")
_OFFSETS = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_NON_NEGATIVE_INTEGER = Range(0, np.inf, "an integer of at least 0")


def random_walk(num_states: int = 20, discount: float = 0.9) -> MDP:
    """Builds the symmetric random walk of Huang and Zhu's TD(lambda) case study.

    The only action moves to either neighbour with probability 1/2; a move past an end stays in the
    same state. State i = 1, ..., n has the cost min(i, n + 1 - i).

    Args:
        num_states: Number of states, n.
        discount: Discount factor in [0, 1).

    Returns:
        A cost model with the states "1" to "n" and the action "walk".

    Raises:
        InputError: If an argument is out of range.
    """
    num_states = _convert_scalar("num_states", num_states, int, COUNT)
    check_model_size(num_states, 1, 2)
    state = np.repeat(np.arange(num_states), 2)
    outcomes = Outcomes(
        states=make_default_labels(num_states + 1)[1:],
        actions=("walk",),
        sense="cost",
        state=state,
        action=np.zeros_like(state),
        successor=np.clip(state + np.tile([-1, 1], num_states), 0, num_states - 1),
        probability=np.full(len(state), 0.5),
        payoff=np.minimum(state + 1.0, num_states - state),
        terminates=np.zeros(len(state), bool),
    )
    return MDP(**pack_outcomes(outcomes), discount=discount)


def polynomial_features(num_states: int, degree: int = 2) -> Float[np.ndarray, "states features"]:
    """Builds the features 1, i, ..., i^degree of the states i = 1, ..., `num_states`.

    Args:
        num_states: Number of states.
        degree: Highest power, at least 0.

    Returns:
        A float64 array `[num_states, degree + 1]`.

    Raises:
        InputError: If an argument is out of range.
    """
    num_states = _convert_scalar("num_states", num_states, int, COUNT)
    degree = _convert_scalar("degree", degree, int, _NON_NEGATIVE_INTEGER)
    return np.vander(np.arange(1.0, num_states + 1), degree + 1, increasing=True)


def reservoir(discount: float = 0.8) -> MDP:
    """Builds the water reservoir model, after the example in Huang and Zhu (2019).

    Args:
        discount: Discount factor in [0, 1).

    Returns:
        A cost model with the water levels "high", "medium" and "low" as states, and the gate
        settings "shut" and "open" as actions.

    Raises:
        InputError: If `discount` is out of range.
    """
    p_shut = [[1.0, 0.0, 0.0], [0.6, 0.4, 0.0], [0.1, 0.5, 0.4]]
    p_open = [[0.3, 0.7, 0.0], [0.1, 0.2, 0.7], [0.0, 0.0, 1.0]]
    return MDP.from_arrays(
        [p_shut, p_open],
        cost=[[30, -5], [6, -10], [0, 0]],
        discount=discount,
        layout="ass",
        states=("high", "medium", "low"),
        actions=("shut", "open"),
    )


def gridworld(
    rows: Sequence[str] = HAZARD_MAP,
    slip: float = 0.1,
    hazard_cost: float = 25.0,
    discount: float = 0.9,
) -> MDP:
    """Builds a stochastic grid world in which hazards and goals end the episode.

    Args:
        rows: The map, with one character per cell: `S` start, `.` floor, `#` wall, `H` hazard or
            `G` goal. The initial state is uniform over the `S` cells.
        slip: Probability of moving perpendicular to the chosen direction, half of it to each side.
        hazard_cost: Cost of a move into a hazard. Every other move costs 1.
        discount: Discount factor in [0, 1]. At 1, every policy must terminate.

    Returns:
        A cost model with the actions "up", "right", "down" and "left". Its states are labelled by
        row and column, from "r0c0".

    Raises:
        InputError: If the map is malformed, or an argument is out of range.
    """
    slip = _convert_scalar("slip", slip, float, PROBABILITY)
    hazard_cost = _convert_scalar("hazard_cost", hazard_cost, float, None)
    symbols = {symbol for text in rows for symbol in text}
    if isinstance(rows, str) or "S" not in symbols or symbols - set("S.#HG"):
        raise InputError(
            "rows must be a list of strings of the characters S . # H G, with at least one S, "
            f"got a {type(rows).__name__} with the characters {sorted(symbols)}"
        )
    cells = {
        (row, column): symbol
        for row, text in enumerate(rows)
        for column, symbol in enumerate(text)
        if symbol != "#"
    }
    state_index = {cell: index for index, cell in enumerate(cells)}
    # Each action has three outcomes: the chosen direction, and the two perpendicular ones.
    offsets = [
        offset
        for down, right in _OFFSETS.values()
        for offset in ((down, right), (right, down), (-right, -down))
    ]
    successor = np.array(
        [
            state_index.get((row + down, column + right), index)
            for (row, column), index in state_index.items()
            for down, right in offsets
        ]
    )
    state, action, outcome = np.indices((len(cells), len(_OFFSETS), 3)).reshape(3, -1)
    cell_symbols = np.array(list(cells.values()))
    outcomes = Outcomes(
        states=tuple(f"r{row}c{column}" for row, column in cells),
        actions=tuple(_OFFSETS),
        sense="cost",
        state=state,
        action=action,
        successor=successor,
        probability=np.where(outcome == 0, 1 - slip, slip / 2),
        payoff=np.where(cell_symbols[successor] == "H", hazard_cost, 1.0),
        terminates=np.zeros(len(state), bool),
    )
    is_start, is_terminal = cell_symbols == "S", np.isin(cell_symbols, ("H", "G"))
    fields = pack_outcomes(
        outcomes,
        start=is_start / is_start.sum(),
        terminal=is_terminal,
        terminal_payoff="drop" if is_terminal.any() else None,
    )
    return MDP(**fields, discount=discount)


def garnets(
    count: int,
    num_states: int = 20,
    num_actions: int = 4,
    num_successors: int = 4,
    discount: float = 0.9,
    seed: int = 0,
) -> Stack[MDP]:
    """Samples a batch of Garnet models.

    Each state-action pair has distinct, uniformly sampled successors, probabilities from the flat
    Dirichlet distribution, and one cost that is uniform in [0, 1).

    Args:
        count: Number of models. The model at an index does not depend on `count`.
        num_states: Number of states of each model.
        num_actions: Number of actions, all of which are available in every state.
        num_successors: Branching factor: the number of successors of each pair.
        discount: Discount factor in [0, 1).
        seed: Non-negative seed of the NumPy generator.

    Returns:
        A sequence of `count` cost models, stored as one pytree with a leading batch axis.

    Raises:
        InputError: If an argument is out of range, or `num_successors` exceeds `num_states`.
    """
    count = _convert_scalar("count", count, int, COUNT)
    num_states = _convert_scalar("num_states", num_states, int, COUNT)
    num_actions = _convert_scalar("num_actions", num_actions, int, COUNT)
    num_successors = _convert_scalar("num_successors", num_successors, int, COUNT)
    check_model_size(num_states, num_actions, num_successors)
    discount = _convert_scalar("discount", discount, float, DISCOUNT)
    seed = _convert_scalar("seed", seed, int, _NON_NEGATIVE_INTEGER)
    if num_successors > num_states:
        raise InputError(
            f"num_successors must be at most num_states={num_states}, got {num_successors}"
        )
    shape = (count, num_states, num_actions, num_successors)
    successor_rng, probability_rng, cost_rng = np.random.default_rng(seed).spawn(3)
    weights = probability_rng.exponential(size=shape)
    arrays: dict[str, np.ndarray] = {
        "successor": _sample_subsets(successor_rng, num_states, shape),
        "probability": weights / weights.sum(-1, keepdims=True),
        "payoff": np.repeat(cost_rng.random((*shape[:3], 1)), num_successors, axis=-1),
        "terminates": np.zeros(shape, bool),
        "start": np.full(shape[:2], 1 / num_states),
        "discount": np.full(count, discount, float),
    }
    first_model = MDP(
        states=make_default_labels(num_states),
        actions=make_default_labels(num_actions),
        sense="cost",
        **{name: array[0] for name, array in arrays.items()},
    )
    return Stack(jax.tree.map_with_path(lambda path, _: arrays[path[0].name], first_model))


def garnet(
    num_states: int = 20,
    num_actions: int = 4,
    num_successors: int = 4,
    discount: float = 0.9,
    seed: int = 0,
) -> MDP:
    """Samples one Garnet model.

    Args:
        num_states: Number of states.
        num_actions: Number of actions, all of which are available in every state.
        num_successors: Branching factor: the number of successors of each state-action pair.
        discount: Discount factor in [0, 1).
        seed: Non-negative seed of the NumPy generator.

    Returns:
        The first model that `garnets` samples for the same arguments.

    Raises:
        InputError: If an argument is out of range, or `num_successors` exceeds `num_states`.
    """
    return garnets(1, num_states, num_actions, num_successors, discount, seed)[0]


def _sample_subsets(
    rng: np.random.Generator, population_size: int, shape: tuple[int, ...]
) -> Int[np.ndarray, "*shape"]:
    """Samples integers that are distinct along the last axis, with Floyd's algorithm."""
    uniform = rng.random(shape)
    subsets = np.zeros(shape, np.int32)
    for index, max_value in enumerate(range(population_size - shape[-1], population_size)):
        sample = (uniform[..., index] * (max_value + 1)).astype(np.int32)
        is_duplicate = (subsets[..., :index] == sample[..., None]).any(-1)
        subsets[..., index] = np.where(is_duplicate, max_value, sample)
    return subsets


def _convert_scalar[T](name: str, value: object, dtype: type[T], valid_range: Range | None) -> T:
    number = convert_numbers(name, value, dtype, valid_range)
    if np.ndim(number):
        raise InputError(f"{name} must be a scalar, got shape {np.shape(number)}")
    return number
