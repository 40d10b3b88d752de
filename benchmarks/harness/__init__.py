"""Installs the peer libraries, and times each in a process of its own."""
