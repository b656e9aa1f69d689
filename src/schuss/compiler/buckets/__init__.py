"""Runs a graph whose sizes are symbolic with a few programs of fixed shapes, on either back end.

A *bucket* gives each symbol a capacity. `padding` rewrites the graph for one, `ladder` chooses the buckets
that get a program, and `program` pads the arguments and cuts the results.
"""
