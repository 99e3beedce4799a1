"""Where shapes and joints are. Nothing here changes a velocity."""
