"""The start of the `tfquant` command. It lies outside the package `tfquant`, whose import loads TensorFlow."""
