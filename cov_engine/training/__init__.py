"""Tuning: visual sentences, the optimisation loop, and LoRA adapters. Needs the `train` extra."""
