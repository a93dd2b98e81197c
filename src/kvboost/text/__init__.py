"""Reading users' text files, and finding sentence boundaries."""
