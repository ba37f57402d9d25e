"""Functions that plot results on matplotlib axes, without pyplot or its global settings."""
