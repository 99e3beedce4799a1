"""What the model is worth on held-out places: hidden patches, cloud filling and land cover."""
