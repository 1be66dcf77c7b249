"""copy, transpose, take, segment_sum and scatter_reduce."""
