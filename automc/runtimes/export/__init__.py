"""From a PyTorch model to a float ONNX graph, and from a graph to a file."""
