"""The dashboard: pages that are rendered on the server, of a cluster or of local folders."""
