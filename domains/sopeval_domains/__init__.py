"""The built-in domains. Each folder is loaded exactly as a user's own would be."""
