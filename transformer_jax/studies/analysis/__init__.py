"""From results to verdicts. `verdicts` has the rules, and `significance` the test."""
