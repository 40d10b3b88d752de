"""The base classes of agents, and the learners that give their phases batches."""
