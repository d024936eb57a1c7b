"""One file for each family of rules. A `Pass` at the top level of a file here is a built-in pass."""

from graphfit.passes.registry import Pass, Plugin, register

__all__ = ["Pass", "Plugin", "register"]
