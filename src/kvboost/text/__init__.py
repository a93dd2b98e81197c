"""Text handling: decoding users' files, parsing prompt files, and finding sentence boundaries."""
