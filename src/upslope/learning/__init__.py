"""Phases, and the feed that walks them through a rollout."""
