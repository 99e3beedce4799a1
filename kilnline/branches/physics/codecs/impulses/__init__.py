"""The impulses codec: the model is asked about each contact and joint, several times a frame."""
