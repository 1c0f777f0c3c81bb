"""Exporting the networks to ONNX, and standing in for them with ONNX Runtime or TensorRT."""
