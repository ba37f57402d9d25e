"""Learning algorithms, behind the interface `Agent`."""
