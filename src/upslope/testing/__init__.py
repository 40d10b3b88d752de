"""Tests that any agent can be put through, a custom one included."""

from upslope.testing.contracts import check_agent

__all__ = ["check_agent"]
