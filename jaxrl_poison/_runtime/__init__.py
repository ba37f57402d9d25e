"""Process-level services: devices, backends, resource limits, signals, files and JAX internals."""
