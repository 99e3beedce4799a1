"""Where chips come from: synthetic landscapes, an npz file or GeoTIFFs."""
