"""Reads models and logs from files, DataFrames and Gymnasium, and writes CSV."""
