"""Model loading, including the checkpoints that `transformers` cannot read or would dequantize."""
