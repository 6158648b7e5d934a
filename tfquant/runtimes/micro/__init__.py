"""TFLite Micro, in a process of its own."""
