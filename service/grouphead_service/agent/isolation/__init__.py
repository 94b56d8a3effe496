"""What keeps jobs apart on a host: the sandbox, the limit on memory, and their own packages."""
