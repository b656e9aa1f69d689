"""Products that skip the zeros of a ReLU's output or gradient, which are about half of its elements.

    y[i, j] = Σ_k h[i, k] w[k, j]    →    for each block of 64 k: for i:
                                              for each k of mask[i]: y[i, j<64] += h[i, k] w[k, j<64]

Rows have their zeros in different places, so a tile is one long row, and each multiply-add needs a load. That
keeps pace only from the nearest cache, which is why the blocks are short. A block of `w` that holds an
infinity or a NaN has no term skipped, so the result is always that of the whole sum.
"""
