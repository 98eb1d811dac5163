"""Expected benefit under uncertain costs."""
