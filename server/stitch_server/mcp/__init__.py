"""`stitch mcp`: the loop's parts as tools for a coding agent."""
