"""Complete experiments, one in each public module.

Each module has a `Config` and implements the `Study` protocol: `run(config)` returns a dataset,
which is the only input of `summarise`, `describe` and `figures`. The modules that the `study`
command runs also have `configure(quick, seeds)`.
"""
