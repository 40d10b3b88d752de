"""Add-ons change the losses or the rule of a phase, and are no part of any agent."""
