"""Weight offloading: streams the layers of a model that does not fit on its device."""
