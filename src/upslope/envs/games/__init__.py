"""Multi-agent games, each as one joint environment."""
