"""The mae branch: a Prithvi-EO-2.0 masked autoencoder for dated satellite images."""
