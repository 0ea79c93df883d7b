"""What is timed: workloads, shapes, and a user's own lengths."""
