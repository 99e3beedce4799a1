"""What physics adds to `kilnline.lm`."""
