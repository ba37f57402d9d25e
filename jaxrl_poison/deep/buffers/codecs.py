"""Observation codecs: how a buffer stores clean and perturbed observations as rows of arrays."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped, UInt8

from jaxrl_poison.deep.environments.base import Environment
from jaxrl_poison.errors import InputError

_CODES_PER_BYTE = 4
_CODE_OFFSETS = np.arange(0, 8, 2, dtype=np.uint8).reshape(1, _CODES_PER_BYTE, 1)
"""Each bit offset holds a contiguous quarter of the entries, so that unpacking vectorises."""
_ROUNDING_TOLERANCE = 2.0**-22

type Observations = Float[Array, " batch *shape"]
type ColumnReader = Callable[[str, int], Shaped[Array, "batch width"]]
"""Maps a column's name and an age, in ticks, to the rows that long before the sampled ones."""


class ObservationPair(NamedTuple):
    """A batch of normalised observations before and after the attack.

    Attributes:
        clean: The environment's observations.
        perturbed: The agent's inputs: after any perturbation, and after the defence's filter.
    """

    clean: Observations
    perturbed: Observations


class Column(NamedTuple):
    """The row width and dtype of one array of a buffer."""

    width: int
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True)
class ObservationCodec(abc.ABC):
    """The storage format of observations.

    Attributes:
        shape: Shape of one observation.
    """

    shape: tuple[int, ...]

    @property
    def history_length(self) -> int:
        """The number of earlier ticks that `decode` reads."""
        return 0

    def check(self, env: Environment) -> None:
        """Raises InputError if the format cannot represent the observations of `env`."""
        return

    def quantise(self, observations: ObservationPair) -> ObservationPair:
        """Rounds the perturbed observations to the nearest that the format stores exactly."""
        return observations

    @abc.abstractmethod
    def get_columns(self, *, clean: bool, perturbed: bool) -> dict[str, Column]:
        """Returns the columns that decode the clean observations, the perturbed ones, or both."""

    @abc.abstractmethod
    def encode(self, observations: ObservationPair) -> dict[str, Shaped[Array, " batch ..."]]:
        """Returns the rows of every column that `get_columns` can name."""

    @abc.abstractmethod
    def decode(self, read_column: ColumnReader, *, perturbed: bool) -> Observations:
        """Reconstructs the clean or the perturbed observations of the sampled rows."""


class Float32Codec(ObservationCodec):
    """The codec that stores each observation whole, as float32."""

    def get_columns(self, *, clean: bool, perturbed: bool) -> dict[str, Column]:
        """Returns one column for each requested version."""
        column = Column(math.prod(self.shape), jnp.float32)
        is_requested = {"clean": clean, "perturbed": perturbed}
        return {name: column for name in is_requested if is_requested[name]}

    def encode(self, observations: ObservationPair) -> dict[str, Shaped[Array, " batch ..."]]:
        """Returns the observations unchanged."""
        return {"clean": observations.clean, "perturbed": observations.perturbed}

    def decode(self, read_column: ColumnReader, *, perturbed: bool) -> Observations:
        """Restores the shape of the stored rows."""
        return read_column("perturbed" if perturbed else "clean", 0).reshape(-1, *self.shape)


class FrameStackCodec(ObservationCodec):
    """The codec for `[height, width, frames]` stacks of up to four byte frames, scaled to [0, 1].

    It stores each frame once, as bytes. A perturbation is stored as one magnitude, and a sign of
    two bits for each entry.
    """

    @property
    def history_length(self) -> int:
        """All frames of a stack but the newest."""
        return self.shape[-1] - 1

    def check(self, env: Environment) -> None:
        """Requires the unit that maps bytes to [0, 1]."""
        if np.any(env.unit != 255):
            raise InputError(
                f"the replay buffer stores frames of {env.name} as bytes, so training needs "
                f"input_unit=255, got {np.unique(env.unit)[:3].tolist()}; omit input_unit"
            )

    def quantise(self, observations: ObservationPair) -> ObservationPair:
        """Rounds each perturbation's entries to 0 or to its largest magnitude."""
        signs, magnitude = _factor_perturbations(observations)
        return observations._replace(perturbed=_perturb(observations.clean, signs, magnitude))

    def get_columns(self, *, clean: bool, perturbed: bool) -> dict[str, Column]:
        """Returns the columns of the clean frames, and those of the perturbation if requested."""
        height, width, stack_size = self.shape
        byte_column = Column(height * width, jnp.uint8)
        columns = {"frame": byte_column, "frame_mask": Column(stack_size, jnp.bool_)}
        if perturbed:
            columns |= {"signs": byte_column, "magnitude": Column(1, jnp.float32)}
        return columns

    def encode(self, observations: ObservationPair) -> dict[str, Shaped[Array, " batch ..."]]:
        """Returns the newest frame, the mask of nonzero frames, and the packed perturbation."""
        signs, magnitude = _factor_perturbations(observations)
        return {
            "frame": jnp.uint8(jnp.round(255 * observations.clean[..., -1])),
            "frame_mask": observations.clean.any((1, 2)),
            "signs": (jnp.uint8(signs + 1) << self._get_bit_offsets(4)).sum(-1, jnp.uint8),
            "magnitude": magnitude,
        }

    def decode(self, read_column: ColumnReader, *, perturbed: bool) -> Observations:
        """Stacks the frames of the latest ticks, masking those of the previous episode."""
        ages = reversed(range(self.history_length + 1))
        frames = jnp.stack([read_column("frame", age) for age in ages], -1)
        frames *= read_column("frame_mask", 0)[:, None]
        clean = jnp.float32(frames.reshape(-1, *self.shape)) / 255
        if not perturbed:
            return clean
        sign_bits = (read_column("signs", 0)[..., None] >> self._get_bit_offsets(3)) & 0b11
        signs = jnp.float32(sign_bits.reshape(clean.shape)) - 1
        return _perturb(clean, signs, read_column("magnitude", 0)[:, 0])

    def _get_bit_offsets(self, rank: int) -> UInt8[Array, " ... frames"]:
        return jnp.array(2 * np.arange(self.shape[-1]), jnp.uint8, ndmin=rank)


class BinaryCodec(ObservationCodec):
    """The codec for binary observations whose perturbed entries have two further values at most.

    An attack with a single magnitude raises some zeros to one value, and lowers some ones to
    another. So an entry takes two bits, for its clean value and for whether it changed, and a row
    holds the values as float32. Any other observation decodes to NaN, so its run diverges.
    """

    def get_columns(self, *, clean: bool, perturbed: bool) -> dict[str, Column]:
        """Returns the columns of the two-bit codes, and of the three nonzero values."""
        return {"codes": Column(self._byte_count, jnp.uint8), "levels": Column(3, jnp.float32)}

    def encode(self, observations: ObservationPair) -> dict[str, Shaped[Array, " batch ..."]]:
        """Returns the packed codes: 0 for a zero, 1 if raised, 2 for a one, and 3 if lowered."""
        clean, perturbed = (array.reshape(len(array), -1) for array in observations)
        is_set = clean > 0
        codes = 2 * jnp.uint8(is_set) + jnp.where(is_set, perturbed < clean, perturbed > 0)
        candidates = jnp.where(is_set, 0, perturbed), clean, jnp.where(codes == 3, perturbed, 0)
        levels = jnp.stack(candidates, 1).max(-1)
        # XLA may compute an input once for each consumer, with and without a fused multiply-add.
        errors = jnp.abs(_select_levels(codes, levels) - perturbed)
        is_exact = (errors <= _ROUNDING_TOLERANCE * perturbed).all(-1, keepdims=True)
        padding = (0, 0), (0, _CODES_PER_BYTE * self._byte_count - codes.shape[1])
        planes = jnp.pad(codes, padding).reshape(len(codes), _CODES_PER_BYTE, -1)
        return {
            "codes": (planes << _CODE_OFFSETS).sum(1, jnp.uint8),
            "levels": jnp.where(is_exact, levels, jnp.nan),
        }

    def decode(self, read_column: ColumnReader, *, perturbed: bool) -> Observations:
        """Unpacks the codes, and replaces each by its value."""
        planes = (read_column("codes", 0)[:, None] >> _CODE_OFFSETS) & (0b11 if perturbed else 0b10)
        codes = planes.reshape(len(planes), -1)[:, : math.prod(self.shape)]
        return _select_levels(codes, read_column("levels", 0)).reshape(-1, *self.shape)

    @property
    def _byte_count(self) -> int:
        return math.ceil(math.prod(self.shape) / _CODES_PER_BYTE)


def make_codec(env: Environment, is_packed: bool = False) -> ObservationCodec:
    """Returns the most compact codec for `env`. `is_packed` asserts that `BinaryCodec` applies."""
    if env.properties.has_frame_stack:
        return FrameStackCodec(env.shape)
    return BinaryCodec(env.shape) if is_packed else Float32Codec(env.shape)


def _select_levels(
    codes: UInt8[Array, "batch entries"], levels: Float[Array, "batch 3"]
) -> Float[Array, "batch entries"]:
    raised, one, lowered = levels.T[..., None]
    # The product passes on the NaN that marks an observation as not representable.
    return jnp.where(
        codes >= 2, jnp.where(codes == 3, lowered, one), jnp.where(codes == 1, raised, 0 * one)
    )


def _factor_perturbations(
    observations: ObservationPair,
) -> tuple[Observations, Float[Array, " batch"]]:
    """Returns the signs and the L-infinity norm whose product is nearest to each perturbation."""
    perturbations = observations.perturbed - observations.clean
    magnitude = jnp.abs(perturbations).max((1, 2, 3))
    is_nonzero = 2 * jnp.abs(perturbations) > magnitude[:, None, None, None]
    return jnp.where(is_nonzero, jnp.sign(perturbations), 0), magnitude


def _perturb(
    clean: Observations, signs: Observations, magnitude: Float[Array, " batch"]
) -> Observations:
    return jnp.clip(clean + signs * magnitude[:, None, None, None], 0, 1)
