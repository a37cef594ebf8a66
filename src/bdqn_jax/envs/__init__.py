"""Environments: pure JAX ones for the compiled loop, and envpool and gymnasium for the host."""
