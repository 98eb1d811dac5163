"""The actions that a reviewer signs."""
