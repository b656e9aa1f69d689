"""Columns whose cells are bags of a few entries among very many: free text, and a wide sparse matrix."""
