"""The scaling benchmark and the simulator. See docs/performance/scaling.md."""
