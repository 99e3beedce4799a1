"""The motion codec: inertia and gravity are built in, and every contact is left to the model."""
