"""A reproducible pipeline that trains small models from scratch."""
