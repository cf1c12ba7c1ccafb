"""The built-in samplers. `collector.samplers` exports them."""
