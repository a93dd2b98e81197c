"""What moved text costs: answers with reuse, against a full read of the same prompts."""
