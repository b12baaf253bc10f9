"""The hand-written Triton that generated kernels call.

A tile's `row` has the shape [rows, 1], and its `column` [1, columns] or [rows, columns]. Both are clamped to what
exists, so a load needs no mask on the rows; `inside` tells which of the tile's values are real.
"""
