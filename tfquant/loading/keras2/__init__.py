"""Models saved by Keras 2, rebuilt in Keras 3 and checked against the original."""
