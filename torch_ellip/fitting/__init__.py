"""The engine under every fit. ``engine.fit`` shows its six steps."""
