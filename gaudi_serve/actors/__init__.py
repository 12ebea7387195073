"""The scheduler and the workers as Ray Serve replicas."""
