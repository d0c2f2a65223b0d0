"""Which samples an epoch holds, in which batches and on which rank. No Ray and no torch."""
