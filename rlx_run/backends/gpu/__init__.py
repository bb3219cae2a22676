"""The backend that runs WGSL shaders, through wgpu."""
