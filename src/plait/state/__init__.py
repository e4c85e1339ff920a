"""A rank's training state: its flat buffers, the reduction of its gradients, and binding a module to them."""
