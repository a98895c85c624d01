"""The training pass and its kernels. Nothing here knows of Keras or of replicas."""
