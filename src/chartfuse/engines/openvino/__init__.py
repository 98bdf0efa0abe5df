"""The `openvino` engine: generation on a CPU with 8-bit weights."""
