"""The use cases. Each is a function of a `Core`; `api.Workspace` gathers them as the public Python API."""
