"""What every engine module is built on. It imports no engine. See `docs/internals/development.md`."""
