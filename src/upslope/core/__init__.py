"""Types and protocols that every other part shares."""
