"""Look into data and model files without reading them whole, and without running anything in them."""
