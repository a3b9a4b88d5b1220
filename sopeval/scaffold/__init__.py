"""Write a new domain: a starter, or a step SOP that a model drafts from an informal one."""
