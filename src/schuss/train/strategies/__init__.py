"""Ways to train an epoch. `base.py` has their protocol, and `compiled_run.strategy_for` chooses one."""
