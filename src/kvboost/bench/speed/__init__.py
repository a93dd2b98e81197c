"""The speed benchmark: against peer engines, against the roofline, and stage by stage."""
