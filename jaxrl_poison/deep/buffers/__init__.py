"""Replay buffers, and the codecs that store their observations."""
