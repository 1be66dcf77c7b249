"""One folder for each family of ops. docs/internals.md says how to add one."""
