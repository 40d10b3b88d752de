"""Arrays in, arrays out: nothing here knows a network or an environment."""
