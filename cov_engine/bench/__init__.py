"""Measuring the engine, its peers and the machine: `cov-engine bench` and `cov-engine profile`."""
