"""Stores finished results and resumable work."""
