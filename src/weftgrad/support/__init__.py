"""Internal. What every layer may use: settings, locks, timers, and safe reading and writing."""
