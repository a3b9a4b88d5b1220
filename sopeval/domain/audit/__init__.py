"""How far a domain's tasks can be trusted. Every finding comes from running and counting."""
