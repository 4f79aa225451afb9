"""The Triton kernels. Importing one of these modules imports Triton, so the host code names them by string."""
