"""Users' layers that define only `forward`, which runs on symbolic arrays and so becomes ops."""
