"""What a layout would cost, worked out with no GPU, no weights and no torch."""
