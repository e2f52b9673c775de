"""What every iterative estimator shares: the loop, the implicit gradient and the collectives."""
