"""What the system tests are built from: processes, hosts, NICs and captures."""
