"""Bypasses JAX's tracing caches, which are keyed by function and ignore changes to globals."""

from contextlib import AbstractContextManager

import jax

_TRACE_TOKEN = jax.make_user_context(default_value=None)


def get_trace_token() -> object | None:
    """Returns the current thread's token, which any cache of user code must include in its key."""
    return _TRACE_TOKEN.value


def use_trace_token(token: object | None) -> AbstractContextManager[None]:
    """Returns a thread-local scope in which JAX reuses only traces made with the same `token`."""
    return _TRACE_TOKEN(token)


def fresh_traces() -> AbstractContextManager[None]:
    """Returns a thread-local scope in which every function is traced again, jitted or not."""
    return use_trace_token(object())
