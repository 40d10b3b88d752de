"""Successor representations, their directions and their eigenoptions, each usable alone."""

from upslope.options.exact import (
    Eigenoptions,
    diffusion_time,
    directions,
    eigenoptions,
    laplacian_directions,
    successor_matrix,
)
from upslope.options.learned import LearnedFeatures, LearnedOptions
from upslope.options.plots import draw
from upslope.options.random_walk import successor_features, successor_representation

__all__ = [
    "Eigenoptions",
    "LearnedFeatures",
    "LearnedOptions",
    "diffusion_time",
    "directions",
    "draw",
    "eigenoptions",
    "laplacian_directions",
    "successor_features",
    "successor_matrix",
    "successor_representation",
]
