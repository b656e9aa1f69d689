"""Tensor code on one of several ranks."""
