"""How named losses become new parameters. Nothing here knows about reinforcement learning."""
