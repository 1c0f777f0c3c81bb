"""What each operator means, in plain PyTorch: the test oracle and the portable backend."""
