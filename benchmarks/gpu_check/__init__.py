"""`make gpu-check`: certifies training on a GPU and measures it, with no network. See docs/gpu.md."""
