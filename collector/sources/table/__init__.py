"""Tables of steps: their text, their columns and the ends of their episodes."""
