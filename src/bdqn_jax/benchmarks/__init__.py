"""`bdqn bench`: named workloads, and how fast this machine runs them."""
