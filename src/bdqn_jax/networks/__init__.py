"""Q-networks: observation encoding, layers, and the ensemble of heads."""
