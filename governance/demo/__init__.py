"""The demo: two simulated years in the life of an ICU sepsis model, and the published AEGIS study."""
