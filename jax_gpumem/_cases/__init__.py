"""What a family's cases for the benchmark and the self-test are made of."""
