"""Columns whose cells are bags of a few entries among very many: free text, and a wide sparse matrix.

A linear model turns each bag into a score for each of the networks' outputs. The networks take the scores as
inputs, and add their own answer to them.
"""
