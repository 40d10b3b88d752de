"""Other packages' environments, in a form that upslope runs. None is imported until named."""
