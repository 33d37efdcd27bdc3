"""Object-oriented trainer templates for JAX."""

__version__ = "0.1.0.dev0"
