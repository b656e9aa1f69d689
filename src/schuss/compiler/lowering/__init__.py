"""From a graph to fused kernels. Both back ends start from these."""
