"""Columns whose cells have thousands of features: free text, a wide sparse matrix, pictures.

A linear model turns each cell into a score for each of the networks' outputs. The networks take the scores as
inputs, and add their own answer to them.
"""
