"""The variational bound: Gaussian pieces, the DDPM losses, and the general hierarchical VAE."""
