"""What the fits, the Fréchet mean and the optimizers share: the loop, the adjoint, the ranks."""
