"""What is measured: one family of workloads a file."""
