"""The learner and the agent, for use in your own loop. They check what they are given.

Observations, actions and masks are the environment's own. Each function is compiled, and composes
with `jit`, `vmap` and `scan`.
"""

from bdqn_jax.standalone.agent import make_agent
from bdqn_jax.standalone.learner import make_learner

__all__ = ["make_agent", "make_learner"]
