"""The recorded graph. It knows neither the dispatcher nor JAX."""
