"""The Keras layers: their arguments, weights and moving statistics."""
