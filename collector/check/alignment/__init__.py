"""Whether actions are stored beside the observations that they caused."""
