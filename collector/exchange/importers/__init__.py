"""One module per foreign format, each turning its files into canonical episodes."""
