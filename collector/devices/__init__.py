"""PyTorch and JAX: their arrays, and the devices that those lie on. Neither is imported unasked."""
