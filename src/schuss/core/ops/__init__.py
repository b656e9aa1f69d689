"""The wider set of operations: compositions of the basic ones beside this package."""
