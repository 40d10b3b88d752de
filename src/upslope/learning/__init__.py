"""Phases, and the two feeds that give them batches: epochs and replay."""
