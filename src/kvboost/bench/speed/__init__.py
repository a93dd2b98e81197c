"""How fast the engine is: against its peers, against the machine, and part by part."""
