"""One job on several nodes, with no standing service: node 0 embeds the coordinator."""
