"""Analyses of the steps of a log: sampling error, and attacks that edit few rows."""
