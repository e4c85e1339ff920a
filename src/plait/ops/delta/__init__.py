"""What a gated delta rule layer computes between its two linears: a convolution, the rule itself, and a gated norm."""
