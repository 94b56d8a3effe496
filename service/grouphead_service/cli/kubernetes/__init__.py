"""What `grouphead kubernetes` prints: where a pod finds its files, and the manifests."""
