"""Chains of frames between two pictures, by DDIM inversion and interpolation of the noise."""
