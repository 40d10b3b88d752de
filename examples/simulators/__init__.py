"""The environments of the how-to examples, each with a hand-written controller."""
