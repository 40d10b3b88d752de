"""Training runs: `train`, `resume` and `Learner`."""
