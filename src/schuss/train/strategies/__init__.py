"""Ways to train an epoch other than one step after another."""
