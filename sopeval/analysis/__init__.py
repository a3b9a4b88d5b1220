"""Turn trial records into tables. Nothing here runs a model or loads a domain."""
