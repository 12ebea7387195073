"""Says whether a device can run here, and whether it computes what the portable kernels do."""
