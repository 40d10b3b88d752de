"""Train CartPole on the compiled path, then score the policy on Gymnasium's own environment."""

import sys

import upslope as up

run = up.train("ppo", "CartPole-v1", steps=100_000, seed=0, compiled=True)
score = up.evaluate(run.policy, "CartPole-v1", episodes=100).mean
print(f"Mean return over 100 episodes: {score:.1f} (475 counts as solved)")
sys.exit(0 if score >= 475 else 1)
