"""What the readers of graphs of operators share, on the way from operators to layers."""
