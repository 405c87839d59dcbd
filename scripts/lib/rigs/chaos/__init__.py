"""Real processes under real signals: `__main__` sends them, and `worker` is what they hit."""
