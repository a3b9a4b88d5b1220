"""Tools that a model may call, and the data behind mock ones."""
