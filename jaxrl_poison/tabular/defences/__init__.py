"""Defences that filter the costs which a tabular learner observes."""
