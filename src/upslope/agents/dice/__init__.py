"""DiCE (Peng et al. 2020): teams that pool experience and are rewarded for differing."""
