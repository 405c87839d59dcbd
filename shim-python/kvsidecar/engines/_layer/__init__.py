"""What every engine module is built on, with no import of an engine. See `docs/adding-an-engine.md`."""
