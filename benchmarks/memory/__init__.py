"""Memory use of the replay buffer and of gradient checkpointing."""
