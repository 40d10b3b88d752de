"""Returns of the presets and of the defaults."""
