"""The replay buffer: a ring of observations, with uniform and prioritized sampling."""
