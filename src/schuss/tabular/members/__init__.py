"""The ensemble's members other than the networks, and the blend of them all.

Each errs in its own way: a linear model extrapolates, a Gaussian process makes the most of few rows, and
trees find sharp edges. They are fitted with NumPy, and predict as modules.
"""
