"""What a family needs in order to offer `accelerate` a rewrite."""
