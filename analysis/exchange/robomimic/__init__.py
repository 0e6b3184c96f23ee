"""robomimic's HDF5 files: `reader` imports them, and `writer` exports them."""
