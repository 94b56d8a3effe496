"""A real Kubernetes of one node, for tests. docs/deploy-testing.md describes it."""
