"""The front door: training, resuming, evaluating, and the files they leave."""
