"""Defences of a deep agent: a term in its loss, a filter on its input, or adversarial training."""

from jaxrl_poison.deep.defences.registry import DEFENCES, make_defence

__all__ = ["DEFENCES", "make_defence"]
