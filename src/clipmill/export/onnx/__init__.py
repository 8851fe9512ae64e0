"""ONNX graphs of both towers, with all that a server needs to feed them."""
