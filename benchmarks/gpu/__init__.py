"""Plans on a CUDA device against PyTorch itself. It needs no network and no OpenVINO."""
