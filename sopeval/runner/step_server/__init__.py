"""Release an SOP one step at a time, over MCP."""
