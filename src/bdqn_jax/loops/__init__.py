"""The two loops that run the agent: compiled for JAX environments, and host for the others."""
