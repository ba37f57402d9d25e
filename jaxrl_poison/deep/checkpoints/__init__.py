"""Checkpoints of trained policies."""

from jaxrl_poison.deep.checkpoints.schema import FORMAT_VERSION

__all__ = ["FORMAT_VERSION"]
