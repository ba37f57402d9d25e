"""Runs the `jaxrl-poison` command line as `python -m jaxrl_poison`."""

import sys

from jaxrl_poison.cli import main

sys.exit(main())
